"""Labels to cases: 1, 0 or unknown for each finding, with every fault named before any work."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

import numpy as np
from rich.progress import track

from maculens.bundle.runtime import usable_cores
from maculens.bundle.vocabulary import NORMAL, OTHER, Scale, Vocabulary
from maculens.datasets.artefacts import NO_DEADLINE, Deadline
from maculens.datasets.cases import Case
from maculens.datasets.index import Index
from maculens.datasets.sheets import SPLIT_NAMES, Row, Sheet, as_name, eye_of, image_of, read_sheet
from maculens.datasets.splitting import with_splits
from maculens.errors import LabelError, RequestError
from maculens.notices import notice
from maculens.parallel import OrderedPool

_VALUES = {"": math.nan} | dict.fromkeys(("1", "yes", "y", "true"), 1.0)
_VALUES |= dict.fromkeys(("0", "no", "n", "false"), 0.0)
_COLUMNS = {
    *("image", "frame", "patient", "eye", "split"),
    *("source", "source_label", "diagnosis", "quality"),
}


def read_cases(source: Path, vocabulary: Vocabulary) -> list[Case]:
    return cases_of(read_sheet(source), vocabulary)


def cases_of(
    sheet: Sheet,
    vocabulary: Vocabulary,
    index: Index | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> list[Case]:
    """Check each row and each image. Without a `split` column, split by patient."""
    _check_columns(sheet, vocabulary)
    known = index or Index()
    masks = {
        name: {path.stem: path for path in folder.glob("*.png")}
        for name in vocabulary.lesions
        if (folder := sheet.folder / "masks" / name).is_dir()
    }

    def read(row: Row) -> Case:
        try:
            return known.inspected(_case(row.cells, sheet, vocabulary, masks), row)
        except (LabelError, RequestError, OSError) as error:
            raise LabelError(f"{row.where}: {str(error).rstrip('.')}.") from None

    cases = []
    try:
        results = OrderedPool(usable_cores(), "labels").map(read, sheet.rows)
        for case in track(results, "Reading the images", len(sheet.rows), transient=True):
            cases.append(case)
            deadline.check()
    finally:
        known.save()
    twins = _check_sides(sheet.rows, cases)
    if "split" in sheet.columns:
        return cases
    return with_splits(cases, [_kind(row.cells) for row in sheet.rows], twins)


def _check_sides(rows: list[Row], cases: list[Case]) -> list[tuple[int, int]]:
    """Refuse a patient or a picture in two splits, and return the pairs of equal pictures."""
    firsts, sides, twins = dict[str, int](), dict[str, str](), []
    for index, (row, case) in enumerate(zip(rows, cases, strict=True)):
        if (side := sides.setdefault(case.patient, case.split)) != case.split:
            known_by = "" if row.cells.get("patient") else ", by file or DICOM Patient ID"
            raise LabelError(f"{row.where}: this {case.split} patient is also in {side}{known_by}.")
        if (first := firsts.setdefault(case.digest, index)) != index:
            twin = cases[first]
            message = f"{row.where}: {case.image.name} is the same picture as {twin.image.name}"
            if twin.split != case.split:
                raise LabelError(f"{message}, which is in {twin.split}. Keep one.")
            differs = (abs(twin.labels - case.labels) == 1).any()
            notice(f"{message}{', with other labels' if differs else ''}.")
            twins.append((first, index))
    return twins


def _kind(cells: dict[str, str]) -> tuple[str, ...]:
    """From the text alone, so that every command and every model divides a table alike."""
    present = (
        n for n, text in cells.items() if n not in _COLUMNS and _VALUES.get(_word(text)) == 1
    )
    return as_name(cells.get("diagnosis", "")), *sorted(present)


def unused_columns(sheet: Sheet, vocabulary: Vocabulary) -> list[str]:
    known = {"", *_COLUMNS, *map(as_name, [*vocabulary.findings, *vocabulary.scales])}
    return [column for column in sheet.columns if column not in known]


def unused_findings(sheet: Sheet, vocabulary: Vocabulary) -> list[str]:
    """The yes-or-no columns that name none of the findings."""
    values = {
        column: {_word(row.cells.get(column, "")) for row in sheet.rows}
        for column in unused_columns(sheet, vocabulary)
        if column not in map(as_name, vocabulary.not_assessed)
    }
    return [column for column, seen in values.items() if any(seen) and seen <= set(_VALUES)]


def by_diagnosis(columns: Iterable[str], vocabulary: Vocabulary) -> bool:
    """Whether a row names one class. Beside columns for independent ones, a diagnosis is a note."""
    return vocabulary.exclusive or set(columns).isdisjoint(_class_columns(vocabulary))


def _class_columns(vocabulary: Vocabulary) -> list[str]:
    return [*map(as_name, [*vocabulary.classes, *vocabulary.scales])]


def diagnoses(vocabulary: Vocabulary) -> list[str]:
    """What a diagnosis cell may hold, blank included."""
    return [
        "",
        *map(as_name, vocabulary.classes),
        *([] if vocabulary.exclusive_count else [NORMAL, OTHER]),
    ]


def _check_columns(sheet: Sheet, vocabulary: Vocabulary) -> None:
    if not sheet.rows:
        raise LabelError("The labels name no image that can be used.")
    named = {as_name(name) for name in vocabulary.findings}
    for column in unused_findings(sheet, vocabulary):
        if meant := get_close_matches(column, named - set(sheet.columns), 1, 0.65):
            raise LabelError(f"There is no column named {meant[0]}. Rename or remove {column}.")
    if not {"diagnosis", "quality", *_class_columns(vocabulary)} & set(sheet.columns):
        classes = ", ".join(_class_columns(vocabulary))
        raise LabelError(f"The labels need a column named diagnosis, or one of: {classes}.")


def _case(
    cells: dict[str, str], sheet: Sheet, vocabulary: Vocabulary, masks: dict[str, dict[str, Path]]
) -> Case:
    image = image_of(cells, sheet)
    if (frame := cells.get("frame")) and not (frame.isdecimal() and int(frame)):
        raise LabelError(f"frame is {frame!r}, and must be a number from 1")
    split = _choice(cells, "split", [*SPLIT_NAMES]) if "split" in sheet.columns else ""
    return Case(
        image=image,
        split=SPLIT_NAMES.get(split, ""),
        patient=cells.get("patient", "").lower(),
        labels=np.array(_labels(cells, sheet, vocabulary), np.float32),
        cells=cells,
        masks={name: paths[image.stem] for name, paths in masks.items() if image.stem in paths},
        frame=int(frame) if frame else None,
        eye=eye_of(cells) or "",
    )


def _graded(cells: dict[str, str], column: str, scale: Scale) -> dict[str, float]:
    """What a grade says of each of its scale's steps."""
    ranges = {"": (0, len(scale.steps))} | {str(g): (g, g) for g in range(len(scale.grades))}
    ranges |= {as_name(name): reach for name, reach in scale.aliases.items()}
    low, high = ranges[_choice(cells, column, [*ranges])]
    return {
        name: 1 if grade <= low else 0 if grade > high else math.nan
        for grade, name in enumerate(scale.steps, 1)
    }


def _labels(cells: dict[str, str], sheet: Sheet, vocabulary: Vocabulary) -> list[float]:
    labels = {n: _VALUES[_choice(cells, as_name(n), [*_VALUES])] for n in vocabulary.findings}
    for name, scale in vocabulary.scales.items():
        steps = _graded(cells, as_name(name), scale)
        labels |= {n: value for n, value in steps.items() if as_name(n) not in sheet.columns}
    if not by_diagnosis(sheet.columns, vocabulary):
        return list(labels.values())
    said = {_choice(cells, "diagnosis", diagnoses(vocabulary))} - {""}
    said |= {as_name(name) for name in vocabulary.classes if labels[name] == 1}
    if len(said) > 1:
        raise LabelError(f"{' and '.join(sorted(said))} exclude each other")
    for name, label in vocabulary.classes.items():
        present = as_name(name) in said or (
            label.catch_all and not vocabulary.exclusive and NORMAL not in said
        )
        labels[name] = present if said else math.nan
    return list(labels.values())


def _choice(cells: dict[str, str], column: str, allowed: list[str]) -> str:
    text = cells.get(column, "")
    if (value := _word(text)) not in allowed:
        choices = "1, 0, yes, no or blank" if "yes" in allowed else ", ".join(filter(None, allowed))
        raise LabelError(f"{column} is {text!r}, and must be one of {choices}")
    return value


@lru_cache(1024)
def _word(text: str) -> str:
    """In any letter case, and a digit in any of a spreadsheet's number formats."""
    return re.sub(r"^(\d)([.,]0+)?(e\+0+)?$", r"\1", as_name(text))
