"""Label tables: one row for each image, with 1, 0 or blank (unknown) for each finding."""

import csv
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from maculens.errors import LabelError, RequestError
from maculens.imaging.decoding import decode
from maculens.imaging.source import Picture
from maculens.inference.vocabulary import Vocabulary

SPLITS = ("train", "val", "test")
_VALUES = {"": math.nan} | dict.fromkeys(("1", "1.0", "yes", "true"), 1.0)
_VALUES |= dict.fromkeys(("0", "0.0", "no", "false"), 0.0)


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

    def picture(self) -> Picture:
        try:
            return decode(self.image.read_bytes())
        except RequestError as error:
            raise LabelError(f"{self.image}: {error}") from None


def read_cases(table: Path, vocabulary: Vocabulary) -> list[Case]:
    """Read the whole table, or say which row is at fault."""
    cases, sides = [], dict[str, str]()
    for number, row in _rows(table, vocabulary):
        try:
            case = _case(row, table.parent, vocabulary)
            if (side := sides.setdefault(case.patient, case.split)) != case.split:
                raise LabelError(f"this {case.split} patient is also in {side}")
        except LabelError as error:
            raise LabelError(f"{table}, row {number}: {error}.") from None
        cases.append(case)
    return cases


def in_split(cases: list[Case], split: str) -> list[Case]:
    if chosen := [case for case in cases if case.split == split]:
        return chosen
    raise LabelError(f"The label table has no row whose split is {split}.")


def patient_weights(cases: list[Case]) -> NDArray[np.float64]:
    """1 for a patient's two eyes, and less for each of dozens of near-identical slices."""
    images = Counter(case.patient for case in cases)
    return np.array([min(2 / images[case.patient], 1) ** 0.5 for case in cases])


def _rows(table: Path, vocabulary: Vocabulary) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header, which is the first row that has a cell named `image`."""
    try:
        lines = table.read_text("utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise LabelError(f"{table} cannot be read as a UTF-8 CSV file: {error}") from None
    headers = (
        (start, delimiter, [name.strip().lower() for name in cells])
        for start, line in enumerate(lines)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    )
    start, delimiter, header = next((h for h in headers if "image" in h[2]), (0, ",", []))
    classes = ["diagnosis"] if vocabulary.exclusive else vocabulary.classes
    for name in ("image", "split", *classes, *vocabulary.lesions):
        if header.count(name) != 1:
            raise LabelError(f"{table} needs exactly one column named {name}.")
    rows = []
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    for number, cells in enumerate(reader, start + 2):
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise LabelError(f"{table}, row {number}: it has more cells than the header.")
        if any(cells):
            rows.append(
                (number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))
            )
    return rows


def _case(row: dict[str, str], folder: Path, vocabulary: Vocabulary) -> Case:
    if vocabulary.exclusive:
        diagnosis = _choice(row, "diagnosis", ["", *vocabulary.classes])
        row |= {name: diagnosis and str(int(diagnosis == name)) for name in vocabulary.classes}
    image = folder / PureWindowsPath(row["image"]).as_posix()
    if not image.is_file():
        raise LabelError("its image does not exist (paths are relative to the table)")
    masks = {name: folder / "masks" / name / f"{image.stem}.png" for name in vocabulary.lesions}
    labels = [_VALUES[_choice(row, name, list(_VALUES))] for name in vocabulary.findings]
    return Case(
        image=image,
        split=_choice(row, "split", list(SPLITS)),
        patient=(row.get("patient") or str(image)).lower(),
        source=(row.get("source") or "all").lower(),
        source_label=row.get("source_label", ""),
        labels=np.array(labels, np.float32),
        masks={name: path for name, path in masks.items() if path.exists()},
    )


def _choice(row: dict[str, str], column: str, allowed: list[str]) -> str:
    if (value := row[column].lower()) not in allowed:
        choices = ", ".join(choice or "blank" for choice in allowed)
        raise LabelError(f"{column} is {row[column]!r}, and must be one of {choices}")
    return value
