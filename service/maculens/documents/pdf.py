"""The patient's report. Its first page stands alone, and prints in black and white."""

import io
import threading
from functools import cache
from importlib import resources
from typing import Any
from xml.sax.saxutils import escape

from PIL import Image as Pillow
from reportlab import platypus, rl_config
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.platypus import Flowable, KeepInFrame, PageBreak, Paragraph, Spacer, Table

from maculens import __version__
from maculens.analysis import wording
from maculens.analysis.clearing import SIDES
from maculens.analysis.results import NOTICE
from maculens.documents.maps import jpeg_of, read_levels
from maculens.documents.visit import Image, Visit
from maculens.imaging.header import Laterality

MARGIN = 15 * mm
WIDTH, HEIGHT = A4[0] - 2 * MARGIN - 12, A4[1] - 2 * MARGIN - 12  # a frame has 6 points of padding
MOST_FINDINGS, MOST_LINES = 6, 6
_STYLES = {
    name: ParagraphStyle(name, fontName=f"Maculens-{weight}", fontSize=size, leading=1.3 * size)
    for name, weight, size in (
        ("action", "Bold", 26),
        ("heading", "Bold", 13),
        ("reason", "Regular", 12),
        ("strong", "Bold", 9.5),
        ("body", "Regular", 9.5),
        ("small", "Regular", 8),
    )
}
_TOP_LEFT = [("VALIGN", (0, 0), (-1, -1), "TOP"), ("LEFTPADDING", (0, 0), (0, -1), 0)]
_writing = threading.Lock()  # a font's subsetting keeps its place in shared state
rl_config.useA85 = 0  # in pure Python it takes longer than all the rest


def patient_report(visit: Visit, *, replaces: bool = False) -> bytes:
    """The same visit gives the same bytes."""
    saved = io.BytesIO()
    with _writing:
        first = KeepInFrame(WIDTH, HEIGHT, _first_page(visit, replaces), mode="shrink")
        margins: dict[str, Any] = dict.fromkeys(
            ("leftMargin", "rightMargin", "topMargin", "bottomMargin"), MARGIN
        )
        document = platypus.SimpleDocTemplate(
            saved,
            pagesize=A4,
            invariant=True,
            title="Retinal screening report",
            author="Maculens",
            **margins,
        )
        footer = _printable(f"{_patient_line(visit)[:110]} | {NOTICE}")

        def foot(canvas: Any, _: object) -> None:
            canvas.setFont("Maculens-Regular", 8)
            canvas.drawString(MARGIN + 6, 9 * mm, f"{footer} | Page {canvas.getPageNumber()}")

        document.build([first, *_further_pages(visit)], foot, foot)
    return saved.getvalue()


@cache
def _letters() -> set[int]:
    """Registers Roboto, which has the Latin, Greek and Cyrillic letters."""
    for weight in ("Bold", "Regular"):
        path = resources.files("font_roboto") / "files" / f"Roboto-{weight}.ttf"
        pdfmetrics.registerFont(font := TTFont(f"Maculens-{weight}", str(path)))
    return set(font.face.charToGlyph)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() and ord(c) in _letters() else "?" for c in text)


def _text(text: str, style: str = "body") -> Paragraph:
    return Paragraph(escape(_printable(text)), _STYLES[style])


def _patient_line(visit: Visit) -> str:
    patient = visit.study.patient
    return (
        ", ".join(filter(None, (patient.name, patient.id and f"ID {patient.id}")))
        or "Patient not named"
    )


def _first_page(visit: Visit, replaces: bool) -> list[Flowable]:
    study, action = visit.study, visit.study.referral.action
    facts = {
        "Born": study.patient.birth_date,
        "Examined": study.date or "date not given",
        "Accession number": study.accession_number,
    }
    # The frame's weight repeats the urgency, for a page that has no colour.
    weight = {"urgent": 6, "refer": 3, "none": 0.5}.get(action, 1.5)
    reasons = study.referral.parts
    verdict = Table(
        [[[_text(study.referral.title, "action"), *(_text(line, "reason") for line in reasons)]]],
        [WIDTH],
        style=[
            ("BOX", (0, 0), (0, 0), weight, "black"),
            *((f"{side}PADDING", (0, 0), (0, 0), 10) for side in ("LEFT", "TOP", "BOTTOM")),
        ],
    )
    eyes = Table([[_eye(visit, side) for side in SIDES]], [WIDTH / 2] * 2, style=_TOP_LEFT)
    unnamed = sorted({n for i in visit.images if i.result for n in i.result.not_assessed})
    named = _patient_line(visit)
    return [
        _text("Retinal screening report", "small"),
        _text(named[:200], "heading"),
        *(
            [_text("A ? stands for a letter that cannot be printed.", "small")]
            if _printable(named) != named
            else []
        ),
        _text("    ".join(f"{name}: {value[:64]}." for name, value in facts.items() if value)),
        *([_text(wording.REPLACES, "strong")] if replaces else []),
        Spacer(0, 4 * mm),
        verdict,
        Spacer(0, 4 * mm),
        eyes,
        *_listed("Not read", study.unread),
        *_listed("Not assessed", study.not_assessed),
        Spacer(0, 3 * mm),
        _text(wording.THIS_STUDY_ONLY, "small"),
        *([_text(wording.not_assessed(unnamed), "small")] if unnamed else []),
        _text(
            f"Maculens {__version__}. Models: {'; '.join(visit.models) or 'none was used'}.",
            "small",
        ),
        _text(NOTICE, "strong"),
    ]


def _listed(title: str, lines: list[str]) -> list[Flowable]:
    more = [f"And {len(lines) - MOST_LINES} more."] if len(lines) > MOST_LINES else []
    return (
        [Spacer(0, 2 * mm), _text(title, "strong"), *map(_text, lines[:MOST_LINES] + more)]
        if lines
        else []
    )


def _eye(visit: Visit, side: Laterality) -> list[Flowable]:
    eye = visit.study.eyes[side]
    if not eye.referral:
        return [_text(f"{wording.EYES[side]}: not examined", "heading")]
    column: list[Flowable] = [
        _text(f"{wording.EYES[side]}: {eye.referral.title.lower()}", "heading"),
        Spacer(0, 2 * mm),
    ]
    if not eye.images:
        return [*column, _text(eye.referral.sentence)]
    image = visit.images[eye.images[0]]
    column += _pictures(image, WIDTH / 2 - 14, 58 * mm)
    rows = [
        [_text(f.display), _text(wording.answer_of(f)), _text(wording.percent(f.probability))]
        for f in image.concerning()[:MOST_FINDINGS]
    ]
    if rows:
        lines: list[Any] = [
            *_TOP_LEFT,
            ("LINEABOVE", (0, 0), (-1, -1), 0.25, "grey"),
            ("RIGHTPADDING", (0, 0), (-1, -1), 0),
        ]
        column.append(Table(rows, [WIDTH / 2 - 122, 50, 58], style=lines, hAlign="LEFT"))
    if not rows or "ungradable" in eye.referral.reasons:
        column.append(_text(eye.referral.sentence))
    grades = image.result.grades.values() if image.result and not image.result.cause else ()
    return column + [_text(wording.about_grade(grade)) for grade in grades if grade.value and rows]


def _pictures(image: Image, width: float, height: float) -> list[Flowable]:
    """The picture, and under it the same with the deciding finding's map."""
    if not (canvas := image.canvases.get(frame := image.shown_frame)):
        return []
    shown = [
        _picture(canvas.image, width, height),
        _text(image.captioned(image.instance.name, frame), "small"),
    ]
    deciding = next(iter(image.concerning()), None)
    if deciding and (drawn := deciding.map):
        marked = canvas.draw(read_levels(drawn), drawn.box, ring=drawn.peak)
        caption = f"Tinted: what most suggests {wording.lower(deciding.display)}."
        caption += " The ring marks the peak." if drawn.peak else ""
        shown += [Spacer(0, 2 * mm), _picture(marked, width, height), _text(caption, "small")]
    return [*shown, Spacer(0, 2 * mm)]


def _picture(picture: Pillow.Image, width: float, height: float) -> Flowable:
    scale = min(width / picture.width, height / picture.height)
    size = (picture.width * scale, picture.height * scale)
    return platypus.Image(io.BytesIO(jpeg_of(picture)), *size, hAlign="LEFT")


def _further_pages(visit: Visit) -> list[Flowable]:
    """Every image, if the first page does not show them all."""
    shown = {eye.images[0] for eye in visit.study.eyes.values() if eye.images}
    counted = {n: image for n, image in enumerate(visit.images) if image.instance.counts}
    if set(counted) <= shown:
        return []
    order = sorted(
        counted.values(), key=lambda image: list(wording.EYES).index(image.instance.laterality)
    )
    rows = []
    for image in order:
        canvas, answer = image.canvases.get(image.shown_frame), image.instance.referral
        notes = [n for n in (image.result.notes if image.result else ()) if n == wording.OFF_MACULA]
        heading = f"{image.instance.name}: {answer.title.lower()}"
        words = [_text(heading, "strong"), *map(_text, [answer.sentence, *notes])]
        rows.append([_picture(canvas.image, 50 * mm, 38 * mm) if canvas else "", words])
    return [
        PageBreak(),
        _text("Each image alone", "heading"),
        _text(
            "The patient's result is on the first page, where a good retake replaces a poor image."
        ),
        Table(rows, [55 * mm, WIDTH - 55 * mm], style=_TOP_LEFT),
    ]
