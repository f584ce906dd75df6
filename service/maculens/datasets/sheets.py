"""The rows of a label table, a workbook or a folder for each class, as text."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from python_calamine import CalamineError, CalamineWorkbook

from maculens.errors import LabelError
from maculens.imaging.folders import images_below

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_NAMES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"} | {
    split: split for split in SPLITS
}
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
Grid = list[list[str]]


class Row(NamedTuple):
    where: str
    cells: dict[str, str]


class Sheet(NamedTuple):
    folder: Path
    """What image paths are relative to."""
    columns: list[str]
    rows: list[Row]


def as_name(text: str) -> str:
    """`Macular hole` and `macular-hole` are both `macular_hole`."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def read_sheet(source: Path) -> Sheet:
    if source.is_dir():
        return _from_folders(source)
    try:
        grids = [*(_sheets if source.suffix.lower() in WORKBOOKS else _readings)(source)]
    except (OSError, UnicodeError, csv.Error, CalamineError) as error:
        raise LabelError(f"{source} is not a UTF-8 CSV file or a workbook: {error}") from None
    headed = [(grid, start) for grid in grids if (start := _header_row(grid)) is not None]
    if not headed:
        raise LabelError(f"{source} has no column named image.")
    if len(headed) > 1 and source.suffix.lower() in WORKBOOKS:
        raise LabelError(f"{source} has several sheets with a column named image. Keep one.")
    grid, start = headed[0]
    columns = [as_name(cell) for cell in grid[start]]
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


def _header_row(grid: Grid) -> int | None:
    return next((index for index, row in enumerate(grid) if "image" in map(as_name, row)), None)


def _readings(table: Path) -> Iterator[Grid]:
    """The text under each separator. Only the right one gives a cell named `image`."""
    for delimiter in ",;\t|":
        with table.open(encoding="utf-8-sig", newline="") as file:
            yield list(csv.reader(file, delimiter=delimiter, skipinitialspace=True))


def _sheets(workbook: Path) -> Iterator[Grid]:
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
    for path in images_below(root):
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
