"""`maculens analyze --by-patient`: one row for each study, the most urgent first."""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track

from maculens.analysis import wording
from maculens.analysis.referral import ACTIONS
from maculens.analysis.results import Options, Referral
from maculens.analysis.study import Study
from maculens.analyzer import Analyzer
from maculens.cli.files import printable, read_file
from maculens.cli.records import csv_row
from maculens.datasets.artefacts import drafting, fingerprint
from maculens.datasets.sheets import eye_of, image_of, read_sheet
from maculens.errors import LabelError, OutputError, RequestError
from maculens.imaging.decoding import header_in
from maculens.imaging.header import Header, Laterality
from maculens.notices import notice
from maculens.parallel import OrderedPool
from maculens.visits import File, Visits

COLUMNS = (
    *("patient", "name", "date", "accession_number", "action", "reason"),
    *(
        "right_eye",
        "left_eye",
        "right_eye_reason",
        "left_eye_reason",
        "not_read",
        "report",
        "files",
    ),
)
_MEANINGFUL = ("image", "patient", "eye", "name", "date")


@dataclass
class _Visit:
    files: list[File] = field(default_factory=list)
    stated: dict[str, str] = field(default_factory=dict)


def write_worklist(
    analyzer: Analyzer,
    paths: list[Path],
    asked: Options,
    *,
    table: Path | None,
    columns: dict[str, str],
    out: Path | None,
    reports: Path | None,
) -> int:
    """Returns how many files failed."""
    if (
        out
        and out.exists()
        and out.stat().st_size
        and csv_row(COLUMNS[:2]).strip().encode() not in out.read_bytes()[:40]
    ):
        raise OutputError(f"{out} is not a worklist. Choose another --out.")
    pool = OrderedPool(analyzer.callers, "studies")
    visits = Visits(
        analyzer,
        asked.model_copy(update={"maps": "raw" if reports else "none"}),
        pictures=bool(reports),
    )

    def work(group: _Visit) -> tuple[Study, str]:
        visit = visits.read(group.files, stated=group.stated)
        study, name = visit.study, ""
        if reports:
            from maculens.documents.pdf import patient_report

            words = re.sub(
                r"[^\w-]+", "_", f"{study.patient.id or 'unnamed'}-{study.date or 'undated'}"
            )
            name = f"{words[:80]}-{fingerprint([file.name for file in group.files])[:8]}.pdf"
            with drafting(reports / name) as draft:
                draft.write_bytes(patient_report(visit))
        for instance in study.instances:
            instance.result = None  # a year's worklist must fit in memory
        return study, name

    groups = _grouped(analyzer, pool, paths, _table(table, columns, paths) if table else {})
    console = Console(stderr=True)
    done = [
        *track(
            pool.map(work, groups),
            "Analysing",
            len(groups),
            console=console,
            disable=not console.is_terminal,
        )
    ]
    done.sort(key=lambda each: (ACTIONS.index(each[0].referral.action), each[0].date or ""))
    gravest: dict[str, Referral] = {}
    for study, _ in done:  # a camera and a scanner may each open a study for one visit
        first = gravest.setdefault((study.patient.id or "").casefold(), study.referral)
        if study.patient.id and first.action != study.referral.action:
            study.referral.say([*study.referral.parts, wording.about_other_study(first.title)])
    text = "".join(map(csv_row, [COLUMNS, *(_cells(*each) for each in done)]))
    if out:
        with drafting(out) as draft:
            draft.write_text(text, "utf-8-sig", newline="")  # Excel needs the mark to read names
    else:
        sys.stdout.write(text)
    failed = [i for study, _ in done for i in study.instances if i.outcome == "failed"]
    for instance in failed:
        print(f"{instance.file}: {instance.note}", file=sys.stderr)
    return len(failed)


Stated = dict[Path, tuple[dict[str, str], Laterality | None]]


def _table(table: Path, columns: dict[str, str], paths: list[Path]) -> Stated:
    """What a table says of each image, which is beside the table or among the files."""
    sheet, stated, named = read_sheet(table, columns), Stated(), defaultdict(list)
    if unused := [name for name in sheet.columns if name not in ("", *_MEANINGFUL)]:
        notice(f"These columns go unused: {', '.join(unused)}. --column can give them a meaning.")
    names: dict[str, str] = {}
    dated: dict[str, bool] = {}
    for path in paths:
        named[path.name].append(path)
    for row in sheet.rows:
        try:
            cells, image = row.cells, image_of(row.cells, sheet)
            if not cells.get("patient") or not cells.get("image"):
                raise LabelError("it needs an image and a patient")
            patient, name = cells["patient"].casefold(), cells.get("name", "").casefold()
            if name and names.setdefault(patient, name) != name:
                raise LabelError("an earlier row gives this patient another name")
            if dated.setdefault(patient, bool(cells.get("date"))) != bool(cells.get("date")):
                raise LabelError("give each of this patient's rows a date, or none of them")
            tail = Path(cells["image"].replace("\\", "/")).parts
            alike = [path for path in named[image.name] if path.parts[-len(tail) :] == tail]
            image = (alike[0] if len(alike) == 1 and not image.exists() else image).resolve()
            values = {
                "PatientID": cells["patient"],
                "PatientName": cells.get("name"),
                "StudyDate": _day(cells.get("date", "")),
            }
            said = {keyword: value for keyword, value in values.items() if value}, eye_of(cells)
            if stated.setdefault(image, said) != said:
                raise LabelError("an earlier row says something else of this image")
        except LabelError as error:
            raise LabelError(f"{row.where}: {error}.") from None
    return stated


def _day(text: str) -> str:
    """A day and a month can be told apart only where the year comes first, or one is over 12."""
    words = " ".join(re.findall(r"\d+|[a-z]{3,}", text, re.I)[:3])
    named = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
    days = set()
    for layout in ("%Y %m %d", "%d %m %Y", *["%m %d %Y"] * ("." not in text), *named):
        with suppress(ValueError):
            days.add(
                datetime.strptime(re.sub(r"^(\d{4})(\d\d)(\d\d).*", r"\1 \2 \3", words), layout)
            )
    if text and len(days) != 1:
        raise LabelError(f"the date {text!r} is not plain. Write it as YYYY-MM-DD")
    return f"{days.pop():%Y%m%d}" if days else ""


def _grouped(
    analyzer: Analyzer, pool: OrderedPool, paths: list[Path], stated: Stated
) -> list[_Visit]:
    """By the table, else by the study's UID. A file that names neither stands alone."""

    def header_of(path: Path) -> Header:
        try:
            return header_in(read_file(path, analyzer.limits), analyzer.limits)
        except RequestError:  # reported when its turn comes
            return Header()

    given = {path.resolve(): path for path in paths}
    everything = {real: given.get(real, real) for real in (*stated, *given)}
    groups: dict[object, _Visit] = defaultdict(_Visit)
    for (real, path), header in zip(
        everything.items(), pool.map(header_of, everything), strict=True
    ):
        said, side = stated.get(real, ({}, None))
        patient = said.get("PatientID", "").casefold()
        tagged = header.study_uid or header.identity.get("PatientID")
        group = groups[(patient, said.get("StudyDate")) if said else tagged or real]
        group.stated = said | group.stated
        group.files.append(
            File(partial(read_file, path, analyzer.limits), header, printable(path), side)
        )
    return list(groups.values())


def _cells(study: Study, report: str) -> list[object]:
    eyes = [study.eyes[side].referral for side in ("R", "L")]
    return [
        *(study.patient.id, study.patient.name, study.date, study.accession_number),
        *(study.referral.action, study.referral.sentence),
        *(eye and eye.action for eye in eyes),
        *(eye and eye.sentence for eye in eyes),
        " ".join([*study.unread, *study.not_assessed]),
        report,
        "; ".join(dict.fromkeys(instance.file or "" for instance in study.instances)),
    ]
