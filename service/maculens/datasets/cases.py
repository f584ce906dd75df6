"""A labelled image."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maculens.bundle.vocabulary import Vocabulary
from maculens.errors import LabelError
from maculens.imaging.decoding import open_source
from maculens.imaging.source import Picture, Source


@dataclass(frozen=True)
class Case:
    image: Path
    split: str
    patient: str
    source: str
    source_label: str
    labels: NDArray[np.float32]
    """One value for each of the vocabulary's findings; NaN where unknown."""
    masks: dict[str, Path]
    frame: int | None = None
    """Of a volume, from 1."""

    def opened(self) -> Source:
        """The file, as if it held the labelled picture alone."""
        source = open_source(self.image.read_bytes())
        if source.unsupported:
            raise LabelError(source.unsupported)
        frame = self.frame or (1 if source.count == 1 else 0)
        if not 1 <= frame <= source.count:
            raise LabelError(
                f"its file has {source.count} frames: say which one is labelled, "
                "counting from 1, in a column named frame"
            )
        return replace(source, count=1, frames=lambda: islice(source.frames(), frame - 1, frame))

    def picture(self) -> Picture:
        return next(self.opened().frames())

    def narrowed(self, old: Vocabulary, new: Vocabulary) -> "Case":
        """With only those of the old findings that the new vocabulary has."""
        labels = self.labels[[name in new.findings for name in old.findings]]
        if new.rivals and not (labels[: new.rivals] == 1).any():
            labels[: new.rivals] = np.nan
        masks = {name: path for name, path in self.masks.items() if name in new.lesions}
        return replace(self, labels=labels, masks=masks)


def in_split(cases: list[Case], *splits: str) -> list[Case]:
    if chosen := [case for case in cases if case.split in splits]:
        return chosen
    raise LabelError(f"The labels have no row whose split is {' or '.join(splits)}.")


def patient_weights(cases: list[Case]) -> NDArray[np.float64]:
    """1 for a patient's two eyes, and less for each of dozens of near-identical slices."""
    images = Counter(case.patient for case in cases)
    return np.array([min(2 / images[case.patient], 1) ** 0.5 for case in cases])
