"""The output file: JSON Lines, or a CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from maculens.analysis.results import Analysis, Problem
from maculens.errors import OutputError

_COLUMNS = (
    *("file", "status", "referral", "priority", "reasons", "diagnosis", "probability", "detail"),
    *("modality", "laterality", "sha256", "model_sha256"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "'", " ")


class Done(NamedTuple):
    """A file that an earlier run analysed."""

    name: str
    sha256: str
    model: str


class JsonLines:
    header = ""

    def line(self, name: str, outcome: Analysis | Problem) -> str:
        return f'{{"file":{json.dumps(name)},{outcome.model_dump_json()[1:]}\n'

    def parse(self, line: str) -> Done:
        record = json.loads(line)
        source, model = (record.get(key) or {} for key in ("source", "model"))
        return Done(record["file"], source.get("sha256", ""), model.get("sha256", ""))


class Csv:
    def __init__(self, findings: Iterable[str]) -> None:
        self._columns = [*_COLUMNS, *(f"p_{name}" for name in dict.fromkeys(findings))]
        self.header = _row(self._columns)

    def line(self, name: str, outcome: Analysis | Problem) -> str:
        cells: dict[str, Any] = {"file": name, "detail": outcome.detail, "status": "error"}
        if isinstance(outcome, Analysis):
            referral, diagnosis = outcome.referral, outcome.diagnosis
            cells |= {f"p_{n}": finding.probability for n, finding in outcome.findings.items()}
            cells |= outcome.model_dump(include={"status", "modality", "laterality"}) | {
                "referral": "yes" if referral.required else "no",
                "priority": referral.priority,
                "reasons": " ".join(referral.reasons),
                "diagnosis": diagnosis and diagnosis.label,
                "probability": diagnosis and diagnosis.probability,
                "sha256": outcome.source.sha256,
                "model_sha256": outcome.model and outcome.model.sha256,
            }
        return _row([_as_text(cells.get(column)) for column in self._columns])

    def parse(self, line: str) -> Done:
        cells = dict(zip(self._columns, next(csv.reader([line])), strict=True))
        return Done(cells["file"].removeprefix("'"), cells["sha256"], cells["model_sha256"])


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _row(cells: Iterable[object]) -> str:
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons finds no formula after one.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return text.getvalue()


def resume(path: Path, layout: JsonLines | Csv, models: set[str]) -> set[tuple[str, str]]:
    """Ready the file for appending, and return the names and hashes that it has results for.

    A line that was cut short is dropped, and so is a failure, since that file is tried again.
    """
    done = set()
    kept = path.with_name(f"{path.name}.partial")
    path.touch()
    try:
        with (
            path.open(encoding="utf-8", newline="\n") as old,
            kept.open("w", encoding="utf-8", newline="\n") as new,
        ):
            if layout.header and old.readline() not in ("", layout.header):
                raise ValueError
            new.write(layout.header)
            for line in old:
                if not line.endswith("\n") and line.startswith(('{"', '"')):
                    break
                record = layout.parse(line)
                if record.model and record.model not in models:
                    raise ValueError
                if record.sha256:
                    done.add((record.name, record.sha256))
                    new.write(line)
        kept.replace(path)
    except (ValueError, KeyError, AttributeError):
        kept.unlink()
        raise OutputError(
            f"{path} was not written with these models. Choose another --out."
        ) from None
    return done
