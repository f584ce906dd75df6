"""The rows of a label table, a workbook or a folder for each class, as text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple, get_args
from zipfile import BadZipFile, ZipFile

from charset_normalizer import from_path
from python_calamine import CalamineError, CalamineWorkbook

from maculens.errors import LabelError
from maculens.imaging.folders import files_below, is_image
from maculens.imaging.header import Laterality

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_NAMES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"} | {
    split: split for split in SPLITS
}
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
LARGEST_PART = 200_000_000
_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')
_USUAL = dict.fromkeys(("patient_id", "patientid", "patient_no", "patient_number"), "patient")
_USUAL |= {"laterality": "eye", "side": "eye"}
_EYES: dict[str, Laterality] = {"l": "L", "left": "L", "os": "L", "le": "L", "left_eye": "L"}
_EYES |= {"r": "R", "right": "R", "od": "R", "re": "R", "right_eye": "R"}
Grid = list[list[str]]


class Row(NamedTuple):
    where: str
    cells: dict[str, str]


class Sheet(NamedTuple):
    folder: Path
    """What image paths are relative to."""
    columns: list[str]
    rows: list[Row]

    def selected(self, wanted: Callable[[dict[str, str]], bool]) -> "Sheet":
        return self._replace(rows=[row for row in self.rows if wanted(row.cells)])


def image_of(cells: dict[str, str], sheet: Sheet) -> Path:
    return sheet.folder / PureWindowsPath(cells.get("image", "")).as_posix()


def eye_of(cells: dict[str, str]) -> Laterality | None:
    text = cells.get("eye", "")
    if text and as_name(text) not in _EYES:
        raise LabelError(f"eye is {text!r}, and must be L, R, left, right, OS, OD or blank")
    return _EYES.get(as_name(text))


@lru_cache(1024)
def as_name(text: str) -> str:
    """`Macular hole` and `macular-hole` are both `macular_hole`."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def read_sheet(source: Path, meanings: Mapping[str, str] | None = None) -> Sheet:
    """`meanings` says which heading holds each column, where that is not its own name."""
    if source.is_dir():
        return _from_folders(source)
    renamed = {as_name(heading): as_name(name) for name, heading in (meanings or {}).items()}
    try:
        grids = [*(_sheets if source.suffix.lower() in WORKBOOKS else _by_separator)(source)]
    except (OSError, csv.Error, CalamineError, BadZipFile) as error:
        raise LabelError(f"{source} is not a CSV file or a workbook: {error}") from None
    headed = [(grid, *found) for grid in grids if (found := _header(grid, renamed))]
    if not headed:
        raise LabelError(
            f"{source} has no column named image. Name it with --column image=HEADING."
        )
    if len(headed) > 1 and source.suffix.lower() in WORKBOOKS:
        raise LabelError(f"{source} has several sheets with a column named image. Keep one.")
    grid, start, columns = headed[0]
    if absent := set(renamed) - set(map(as_name, grid[start])):
        raise LabelError(f"{source} has no column headed {min(absent)}, which --column names.")
    if repeated := {name for name in columns if name and columns.count(name) > 1}:
        raise LabelError(f"{source} has several columns named {min(repeated)}.")
    rows = []
    for number, cells in enumerate(grid[start + 1 :], start + 2):
        where, cells = f"{source}, row {number}", [cell.strip() for cell in cells]
        if any(cells[len(columns) :]):
            raise LabelError(f"{where}: it has more cells than the header.")
        if any(cells):
            rows.append(Row(where, dict(zip(columns, cells, strict=False))))
    return Sheet(source.parent, columns, rows)


def _header(grid: Grid, renamed: dict[str, str]) -> tuple[int, list[str]] | None:
    """The first row that has a column for the images, and its columns."""
    for index, row in enumerate(grid):
        names = [renamed.get(name, name) for name in map(as_name, row)]
        names = [n if _USUAL.get(n, n) in names else _USUAL[n] for n in names]
        if "image" in names:
            return index, names
    return None


def _by_separator(table: Path) -> Iterator[Grid]:
    """The text under each separator. Only the right one gives a cell named `image`."""
    text = str(from_path(table, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    for delimiter in ",;\t|":
        yield list(csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True))


def _check_extent(workbook: Path) -> None:
    """A sheet is read as one grid, so a stray cell far below the table would take gigabytes."""
    with ZipFile(workbook) as archive:
        for part in archive.infolist():
            if part.file_size > LARGEST_PART:
                raise LabelError(f"{workbook} holds more than 200 MB of text. Save it as CSV.")
            cells = _CELL.findall(archive.read(part)) if "worksheets/" in part.filename else []
            letters = max((column for column, _ in cells), key=lambda c: (len(c), c), default=b"")
            width = sum(26**place * (letter - 64) for place, letter in enumerate(letters[::-1]))
            if cells and width * int(cells[-1][1]) > max(20 * len(cells), 1_000_000):
                far = f"row {int(cells[-1][1])} or column {letters.decode()}"
                raise LabelError(f"{workbook} has a stray cell in {far}. Delete it.")


def _sheets(workbook: Path) -> Iterator[Grid]:
    if workbook.suffix.lower() != ".xls":  # which is too small to hold such a cell
        _check_extent(workbook)
    with CalamineWorkbook.from_path(workbook) as book:
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            values = sheet.to_python(skip_empty_area=False)
            # A patient's cell, merged over both eyes' rows, belongs to each.
            for (top, column), (bottom, _) in sheet.merged_cell_ranges:
                for row in values[top + 1 : bottom + 1]:
                    row[column : column + 1] = values[top][column : column + 1]
            yield [[f"{v:.15g}" if isinstance(v, float) else str(v) for v in r] for r in values]


def _from_folders(root: Path) -> Sheet:
    """[SPLIT/]CLASS/[PATIENT/]IMAGE"""
    rows = []
    for path in filter(is_image, files_below(root)):
        relative = path.relative_to(root)
        folders, cells = list(relative.parts[:-1]), {"image": relative.as_posix()}
        if folders[:1] == ["masks"]:
            continue
        if folders and as_name(folders[0]) in SPLIT_NAMES:
            cells["split"] = folders.pop(0)
        if not folders:
            raise LabelError(f"{path} is in no class's folder.")
        cells |= dict(zip(("diagnosis", "patient"), folders, strict=False))
        rows.append(Row(str(path), cells))
    return Sheet(root, sorted({column for row in rows for column in row.cells}), rows)
