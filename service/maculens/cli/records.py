"""The output file: JSON Lines, or a CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from maculens.analysis.results import Analysis, Problem
from maculens.errors import OutputError

_COLUMNS = (
    *("file", "status", "referral", "priority", "reasons", "diagnosis", "probability", "detail"),
    *("modality", "laterality", "sha256", "model_sha256", "action", "reason", "options"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "'", " ", "\t", "\r", "\n")


class Done(NamedTuple):
    """A file that an earlier run analysed."""

    name: str
    sha256: str
    model: str
    options: str


class JsonLines:
    header = ""

    def __init__(self, options: str) -> None:
        self.options = options

    def line(self, name: str, outcome: Analysis | Problem) -> str:
        own = {"file": name} | ({"options": self.options} if self.options else {})
        return f"{json.dumps(own, separators=(',', ':'))[:-1]},{outcome.model_dump_json()[1:]}\n"

    def parse(self, line: str) -> Done:
        record = json.loads(line)
        source, model = (record.get(key) or {} for key in ("source", "model"))
        return Done(
            record["file"],
            source.get("sha256", ""),
            model.get("sha256", ""),
            record.get("options", ""),
        )


class Csv:
    def __init__(self, findings: Iterable[str], options: str) -> None:
        self.options = options
        self._columns = [*_COLUMNS, *(f"p_{name}" for name in dict.fromkeys(findings))]
        self.header = csv_row(self._columns)

    def line(self, name: str, outcome: Analysis | Problem) -> str:
        cells: dict[str, Any] = {
            "file": name,
            "detail": outcome.detail,
            "status": "error",
            "options": self.options,
        }
        if isinstance(outcome, Analysis):
            referral, diagnosis = outcome.referral, outcome.diagnosis
            cells |= {f"p_{n}": finding.probability for n, finding in outcome.findings.items()}
            cells |= outcome.model_dump(include={"status", "modality", "laterality"}) | {
                "referral": "yes" if referral.required else "no",
                "action": referral.action,
                "reason": referral.sentence,
                "priority": referral.priority,
                "reasons": " ".join(referral.reasons),
                "diagnosis": diagnosis and diagnosis.label,
                "probability": diagnosis and diagnosis.probability,
                "sha256": outcome.source.sha256,
                "model_sha256": outcome.model and outcome.model.sha256,
            }
        return csv_row(map(cells.get, self._columns))

    def parse(self, line: str) -> Done:
        cells = dict(zip(self._columns, next(csv.reader([line])), strict=True))
        return Done(
            cells["file"].removeprefix("'"),
            cells["sha256"],
            cells["model_sha256"],
            cells["options"],
        )


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def csv_row(cells: Iterable[object]) -> str:
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons finds no formula after one.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow(
        map(_as_text, cells)
    )
    return text.getvalue()


def resume(
    path: Path, layout: JsonLines | Csv, models: set[str], is_stale: Callable[[Done], bool]
) -> set[str]:
    """Ready the file for appending, and return the names that it has results for.

    A line that was cut short is dropped, and so are a failure and the result of a file that has
    changed, since those are analysed again.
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
                if record.sha256 and record.options != layout.options:
                    raise ValueError
                if record.sha256 and record.name not in done and not is_stale(record):
                    done.add(record.name)
                    new.write(line)
        kept.replace(path)
    except (ValueError, KeyError, AttributeError, TypeError):
        kept.unlink()
        raise OutputError(
            f"{path} was written by another version, model or options. Choose another --out."
        ) from None
    return done
