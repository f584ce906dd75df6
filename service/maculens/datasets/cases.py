"""A labelled image."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maculens.bundle.vocabulary import Record, Vocabulary
from maculens.datasets.artefacts import file_hash
from maculens.errors import LabelError
from maculens.imaging.decoding import open_source
from maculens.imaging.preparation import Prepared, Preprocessing, prepare
from maculens.imaging.recognition import recognise
from maculens.imaging.source import Box, Picture, Pixels, Refusal, Source

OTHER_KIND = Refusal("modality", "unsupported", "The picture is of the other modality.")
_ANYTHING = re.compile("(?s).*")


class Selection(Record):
    """The rows of a table whose cells match, each in full."""

    source: re.Pattern[str] = _ANYTHING
    source_label: re.Pattern[str] = _ANYTHING
    where: dict[str, re.Pattern[str]] = {}
    """Further columns, whose cells are read in lower case."""

    def matches(self, cells: Mapping[str, str]) -> bool:
        return bool(
            self.source_label.fullmatch(cells.get("source_label", ""))
            and self.source.fullmatch(cells.get("source", "").lower())
            and all(p.fullmatch(cells.get(c, "").lower()) for c, p in self.where.items())
        )


@dataclass(frozen=True)
class Cached:
    """Where a cache holds the case's prepared pixels. Its masks are then prepared too."""

    path: Path
    box: Box
    refusal: Refusal | None


@dataclass(frozen=True)
class Case:
    image: Path
    split: str
    patient: str
    labels: NDArray[np.float32]
    """One value for each of the vocabulary's findings; NaN where unknown."""
    cells: Mapping[str, str] = field(default_factory=dict)
    """Its row of the table."""
    masks: Mapping[str, Path] = field(default_factory=dict)
    frame: int | None = None
    """Of a volume, from 1."""
    eye: str = ""
    digest: str = ""
    """Of its pixels."""
    cached: Cached | None = None

    @property
    def source(self) -> str:
        return (self.cells.get("source") or "all").lower()

    @property
    def source_label(self) -> str:
        return self.cells.get("source_label", "")

    @property
    def content(self) -> str:
        """Changes whenever the pixels that a model would be given do."""
        return self.cached.path.name if self.cached else self.digest

    def mask_content(self, lesion: str) -> str:
        return self.masks[lesion].name if self.cached else file_hash(self.masks[lesion])

    def opened(self) -> Source:
        """The file, as if it held the labelled picture alone."""
        source = open_source(self.image.read_bytes())
        if exclusion := source.header.exclusion:
            raise LabelError(exclusion.reason)
        frame = self.frame or (1 if source.count == 1 else 0)
        if not 1 <= frame <= source.count:
            raise LabelError(
                f"its file has {source.count} frames: say which one is labelled, "
                "counting from 1, in a column named frame"
            )
        return replace(source, count=1, frames=lambda: islice(source.frames(), frame - 1, frame))

    def prepared(self, steps: Preprocessing, decoded: Picture | None = None) -> Prepared:
        if cached := self.cached:
            return Prepared(_read_pixels(cached.path), cached.box, cached.refusal)
        modality, picture = recognise(decoded or next(self.opened().frames()))
        if (modality == "fundus") != (steps.mode == "RGB"):
            picture = replace(picture, refusal=OTHER_KIND)
        return prepare(picture, steps)

    def mask(self, lesion: str, size: tuple[int, int], box: Box) -> Pixels:
        """How much of each pixel of `box` the lesion covers, of 255. Any of it gives at least 1."""
        with Image.open(self.masks[lesion]) as mask:
            levels = mask.convert("L")
        if not self.cached:
            levels = levels.point(lambda level: 255 * (level > 0))
        cover = levels.convert("F").resize(size, Image.Resampling.BOX, None if self.cached else box)
        return np.asarray(np.ceil(np.asarray(cover).clip(0, 255)), np.uint8)

    def narrowed(self, old: Vocabulary, new: Vocabulary) -> "Case":
        """With only those of the old findings that the new vocabulary has."""
        labels = self.labels[[name in new.findings for name in old.findings]]
        if (count := new.exclusive_count) and not (labels[:count] == 1).any():
            labels[:count] = np.nan
        masks = {name: path for name, path in self.masks.items() if name in new.lesions}
        return replace(self, labels=labels, masks=masks)


def _read_pixels(path: Path) -> Pixels:
    decode = imagecodecs.png_decode if path.suffix == ".png" else imagecodecs.jpeg8_decode
    return np.atleast_3d(decode(path.read_bytes()))


def in_split(cases: list[Case], *splits: str) -> list[Case]:
    if chosen := [case for case in cases if case.split in splits]:
        return chosen
    if not any(case.split for case in cases):
        raise LabelError("There are too few patients to divide them into splits.")
    raise LabelError(f"The labels have no row whose split is {' or '.join(splits)}.")


def patient_weights(cases: list[Case]) -> NDArray[np.float64]:
    """1 for a patient's two eyes, and less for each of dozens of near-identical slices."""
    images = Counter(case.patient for case in cases)
    return np.array([min(2 / images[case.patient], 1) ** 0.5 for case in cases])


def witnesses(cases: list[Case]) -> list[str]:
    """A few short hashes, by which a bundle later knows a table that it was fitted on."""
    return sorted({case.digest[:12] for case in cases})[:16]


def shares_pictures(cases: list[Case], marks: Collection[str]) -> bool:
    return any(case.digest[:12] in marks for case in cases)
