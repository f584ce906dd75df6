"""What is known of each image file, remembered in a folder so that it is decoded only once.

Given a model's preprocessing, the folder is also a cache of the prepared pixels. It then holds
all that training needs, the label tables included, and stands in for them on another machine.
"""

import hashlib
import threading
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import imagecodecs
from pydantic import TypeAdapter

from maculens import __version__
from maculens.bundle.vocabulary import Record
from maculens.datasets.artefacts import SAVE_EVERY, drafting, fingerprint
from maculens.datasets.cases import Cached, Case
from maculens.datasets.sheets import Row, Sheet
from maculens.errors import LabelError
from maculens.imaging.preparation import Preprocessing
from maculens.imaging.source import Box, Refusal

_WARNING = "This folder holds patients' pictures and labels. Keep it as you keep the originals.\n"


class Entry(Record):
    digest: str
    patient: str
    """A hash of the DICOM Patient ID, if there is one."""
    eye: str = ""
    pixels: str = ""
    """The name of the prepared picture, which is a hash of it."""
    box: Box = (0, 0, 0, 0)
    refusal: Refusal | None = None
    masks: dict[str, str] = {}


class _Table(Record):
    preprocessing: Preprocessing
    columns: list[str]
    rows: list[tuple[dict[str, str], Entry]]


_ENTRIES = TypeAdapter(dict[str, Entry])


class Index:
    """With no folder, it remembers nothing."""

    def __init__(self, folder: Path | None = None, steps: Preprocessing | None = None) -> None:
        self._folder, self._steps = folder, steps
        self._preparation = fingerprint(__version__, steps)
        self._due, self._saving = time.monotonic() + SAVE_EVERY, threading.Lock()
        self._changed = False
        self._by_row: dict[str, Entry] = {}

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        path = self._folder and self._folder / "files.json"
        return _ENTRIES.validate_json(path.read_bytes()) if path and path.exists() else {}

    def inspected(self, case: Case, row: Row) -> Case:
        """The case with its digest, its cached pixels, and from DICOM what its row leaves out."""
        entry = self._by_row[row.where] = self._by_row.get(row.where) or self._entry(case)
        patient = case.patient or entry.patient or str(case.cells.get("image"))
        case = replace(case, patient=patient, eye=case.eye or entry.eye, digest=entry.digest)
        if not (self._folder and self._steps):
            return case
        pictures = self._folder / "pictures"
        cached = Cached(pictures / entry.pixels, entry.box, entry.refusal)
        return replace(case, cached=cached, masks={n: pictures / f for n, f in entry.masks.items()})

    def save(self) -> None:
        with self._saving:
            if self._folder and self._changed:
                self._changed, self._due = False, time.monotonic() + SAVE_EVERY
                with drafting(self._folder / "files.json") as draft:
                    draft.write_bytes(_ENTRIES.dump_json(self._entries.copy()))

    def keep_table(self, name: str, sheet: Sheet | None) -> None:
        """Store a table whose rows have all been inspected, or forget one."""
        assert self._folder and self._steps
        if sheet is None:
            (self._folder / f"{name}.json").unlink(missing_ok=True)
            return
        rows = [(row.cells, self._by_row[row.where]) for row in sheet.rows]
        table = _Table(preprocessing=self._steps, columns=sheet.columns, rows=rows)
        with drafting(self._folder / f"{name}.json") as draft:
            draft.write_bytes(table.model_dump_json().encode())
        (self._folder / "README.txt").write_text(_WARNING, "utf-8")

    def stored_table(self, name: str) -> Sheet | None:
        if not self._folder or not (path := self._folder / f"{name}.json").exists():
            return None
        table = _Table.model_validate_json(path.read_bytes())
        if table.preprocessing != self._steps:
            raise LabelError(
                f"The pictures in {self._folder} were prepared for another recipe's input. "
                "Start from the original labels."
            )
        rows = [Row(f"{path}, row {n}", cells) for n, (cells, _) in enumerate(table.rows, 1)]
        self._by_row |= {row.where: e for row, (_, e) in zip(rows, table.rows, strict=True)}
        return Sheet(self._folder, table.columns, rows)

    def _entry(self, case: Case) -> Entry:
        if not case.image.is_file():
            raise LabelError("its image does not exist (paths are relative to the table)")
        # The change time is the system's own: no copy or edit can keep it.
        stats = {str(path): path.stat() for path in (case.image, *case.masks.values())}
        files = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]
        key = fingerprint(files, case.frame, case.split == "train", self._preparation)
        entry = self._entries.get(key)
        if entry is None or (self._steps and not self._picture(entry.pixels).exists()):
            entry = self._entries[key] = self._decoded(case)
            self._changed = True
            if time.monotonic() > self._due:
                self.save()
        return entry

    def _decoded(self, case: Case) -> Entry:
        source = case.opened()
        picture = next(source.frames())
        tagged = source.header.identity.get("PatientID")
        entry = Entry(
            digest=hashlib.sha256(picture.pixels.tobytes()).hexdigest()[:32],
            patient=fingerprint(tagged.lower()) if tagged else "",
            eye=source.header.laterality or "",
        )
        if not (steps := self._steps):
            return entry
        prepared, size = case.prepared(steps, picture), (steps.width, steps.height)
        pixels = prepared.pixels.squeeze()
        if case.split == "train":  # a third of the size, and its loss is far below the augmentation
            name = self._keep(imagecodecs.jpeg8_encode(pixels, 97, subsampling="444"), ".jpg")
        else:
            name = self._keep(imagecodecs.png_encode(pixels, 2), ".png")
        masks = {
            lesion: self._keep(
                imagecodecs.png_encode(case.mask(lesion, size, prepared.box)), ".png"
            )
            for lesion in case.masks
        }
        stored = {"pixels": name, "box": prepared.box, "refusal": prepared.refusal, "masks": masks}
        return entry.model_copy(update=stored)

    def _keep(self, data: bytes | bytearray, suffix: str) -> str:
        name = hashlib.sha256(data).hexdigest()[:32] + suffix
        self._picture(name).parent.mkdir(parents=True, exist_ok=True)
        self._picture(name).write_bytes(data)
        return name

    def _picture(self, name: str) -> Path:
        assert self._folder
        return self._folder / "pictures" / name


def is_cache(folder: Path) -> bool:
    return (folder / "labels.json").is_file() and (folder / "pictures").is_dir()
