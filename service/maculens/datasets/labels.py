"""Labels to cases: 1, 0 or unknown for each finding, with every fault named before any work."""

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path, PureWindowsPath

import numpy as np

from maculens.bundle.runtime import usable_cores
from maculens.bundle.vocabulary import NORMAL, OTHER, Record, Vocabulary
from maculens.datasets.cases import Case
from maculens.datasets.sheets import SPLIT_NAMES, Row, Sheet, as_name, read_sheet
from maculens.datasets.splitting import with_splits
from maculens.errors import LabelError, RequestError
from maculens.notices import notice
from maculens.parallel import Crew

_VALUES = {"": math.nan} | dict.fromkeys(("1", "yes", "y", "true"), 1.0)
_VALUES |= dict.fromkeys(("0", "no", "n", "false"), 0.0)
_COLUMNS = {"image", "frame", "patient", "split", "source", "source_label", "diagnosis"}


class Selection(Record):
    """The rows whose `source` and `source_label` match."""

    source: re.Pattern[str] = re.compile("(?s).*")
    source_label: re.Pattern[str] = re.compile("(?s).*")

    def of(self, sheet: Sheet) -> Sheet:
        return sheet._replace(
            rows=[
                row
                for row in sheet.rows
                if self.source.fullmatch(row.cells.get("source", "").lower())
                and self.source_label.fullmatch(row.cells.get("source_label", ""))
            ]
        )


def read_cases(source: Path, vocabulary: Vocabulary) -> list[Case]:
    return cases_of(read_sheet(source), vocabulary)


def cases_of(sheet: Sheet, vocabulary: Vocabulary) -> list[Case]:
    """Check each row and decode each image. Without a `split` column, split by patient."""
    _check_columns(sheet, vocabulary)

    def read(row: Row) -> tuple[Case, bytes]:
        try:
            return _inspect(_case(row.cells, sheet, vocabulary))
        except (LabelError, RequestError, OSError) as error:
            raise LabelError(f"{row.where}: {str(error).rstrip('.')}.") from None

    cases, digests = zip(*Crew(usable_cores(), "labels").map(read, sheet.rows), strict=True)
    firsts, sides, twins = dict[bytes, int](), dict[str, str](), []
    for index, (row, case, digest) in enumerate(zip(sheet.rows, cases, digests, strict=True)):
        if (side := sides.setdefault(case.patient, case.split)) != case.split:
            known_by = "" if row.cells.get("patient") else ", by file or DICOM Patient ID"
            raise LabelError(f"{row.where}: this {case.split} patient is also in {side}{known_by}.")
        if (first := firsts.setdefault(digest, index)) != index:
            twin = cases[first]
            message = f"{row.where}: {case.image.name} is the same picture as {twin.image.name}"
            if twin.split != case.split:
                raise LabelError(f"{message}, which is in {twin.split}. Keep one.")
            differs = (abs(twin.labels - case.labels) == 1).any()
            notice(f"{message}{', with other labels' if differs else ''}.")
            twins.append((first, index))
    if "split" in sheet.columns:
        return list(cases)
    return with_splits(list(cases), [_kind(row.cells) for row in sheet.rows], twins)


def _kind(cells: dict[str, str]) -> tuple[str, ...]:
    """From the text alone, so that every command and every model divides a table alike."""
    present = (
        n for n, text in cells.items() if n not in _COLUMNS and _VALUES.get(_word(text)) == 1
    )
    return as_name(cells.get("diagnosis", "")), *sorted(present)


def unused_findings(sheet: Sheet, vocabulary: Vocabulary) -> list[str]:
    """The yes-or-no columns that name none of the findings."""
    known = {"", *_COLUMNS, *map(as_name, [*vocabulary.findings, *vocabulary.not_assessed])}
    values = {
        column: {_word(row.cells.get(column, "")) for row in sheet.rows}
        for column in sheet.columns
        if column not in known
    }
    return [column for column, seen in values.items() if any(seen) and seen <= set(_VALUES)]


def by_diagnosis(columns: Iterable[str], vocabulary: Vocabulary) -> bool:
    """Whether a row names one class. Beside columns for independent ones, a diagnosis is a note."""
    return vocabulary.exclusive or set(columns).isdisjoint(map(as_name, vocabulary.classes))


def diagnoses(vocabulary: Vocabulary) -> list[str]:
    """What a diagnosis cell may hold, blank included."""
    return ["", *map(as_name, vocabulary.classes), *([] if vocabulary.rivals else [NORMAL, OTHER])]


def _check_columns(sheet: Sheet, vocabulary: Vocabulary) -> None:
    if not sheet.rows:
        raise LabelError("The labels name no image that can be used.")
    named = {as_name(name) for name in vocabulary.findings}
    for column in unused_findings(sheet, vocabulary):
        if meant := get_close_matches(column, named - set(sheet.columns), 1, 0.65):
            raise LabelError(f"There is no column named {meant[0]}. Rename or remove {column}.")
    if not {"diagnosis", *map(as_name, vocabulary.classes)} & set(sheet.columns):
        classes = ", ".join(vocabulary.classes)
        raise LabelError(f"The labels need a column named diagnosis, or one of: {classes}.")


def _case(cells: dict[str, str], sheet: Sheet, vocabulary: Vocabulary) -> Case:
    image = sheet.folder / PureWindowsPath(cells.get("image", "")).as_posix()
    if not image.is_file():
        raise LabelError("its image does not exist (paths are relative to the table)")
    if (frame := cells.get("frame")) and not (frame.isdecimal() and int(frame)):
        raise LabelError(f"frame is {frame!r}, and must be a number from 1")
    masks = {n: sheet.folder / "masks" / n / f"{image.stem}.png" for n in vocabulary.lesions}
    return Case(
        image=image,
        split=SPLIT_NAMES[_choice(cells, "split", [*SPLIT_NAMES])]
        if "split" in sheet.columns
        else "",
        patient=cells.get("patient", "").lower(),
        source=(cells.get("source") or "all").lower(),
        source_label=cells.get("source_label", ""),
        labels=np.array(_labels(cells, sheet, vocabulary), np.float32),
        masks={name: path for name, path in masks.items() if path.exists()},
        frame=int(frame) if frame else None,
    )


def _labels(cells: dict[str, str], sheet: Sheet, vocabulary: Vocabulary) -> list[float]:
    labels = {n: _VALUES[_choice(cells, as_name(n), [*_VALUES])] for n in vocabulary.findings}
    if not by_diagnosis(sheet.columns, vocabulary):
        return list(labels.values())
    said = {_choice(cells, "diagnosis", diagnoses(vocabulary))} - {""}
    said |= {as_name(name) for name in vocabulary.classes if labels[name] == 1}
    if len(said) > 1:
        raise LabelError(f"{' and '.join(sorted(said))} exclude each other")
    for name, label in vocabulary.classes.items():
        present = as_name(name) in said or (label.catch_all and NORMAL not in said)
        labels[name] = present if said else math.nan
    return list(labels.values())


def _choice(cells: dict[str, str], column: str, allowed: list[str]) -> str:
    text = cells.get(column, "")
    if (value := _word(text)) not in allowed:
        choices = "1, 0, yes, no or blank" if "yes" in allowed else ", ".join(filter(None, allowed))
        raise LabelError(f"{column} is {text!r}, and must be one of {choices}")
    return value


def _word(text: str) -> str:
    """In any letter case, and a 0 or 1 in any of a spreadsheet's number formats."""
    return re.sub(r"^([01])([.,]0+)?(e\+0+)?$", r"\1", as_name(text))


def _inspect(case: Case) -> tuple[Case, bytes]:
    """The case with its patient, from the DICOM tags if need be, and a digest of its pixels."""
    source = case.opened()
    tagged = str(source.header.get("PatientID") or "").lower() if source.header else ""
    digest = hashlib.sha256(next(source.frames()).image.tobytes()).digest()
    return replace(case, patient=case.patient or tagged or str(case.image)), digest
