"""A result as a picture that any viewer shows: the conclusion, the image and each present map."""

import math
import textwrap
from itertools import islice

import numpy as np
from highdicom import sc
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, uid

from maculens.analysis.results import Analysis
from maculens.bundle.vocabulary import NORMAL
from maculens.documents.codes import SIDES, conclusion
from maculens.documents.identity import check_reportable, copy_patient, naming
from maculens.documents.maps import Canvas, read_levels
from maculens.imaging.source import Source

TILE, COLUMNS, LINE = 512, 2, 28


def secondary_capture(analysis: Analysis, source: Source) -> Dataset:
    header = check_reportable(source.header)
    capture = sc.SCImage(
        np.asarray(overlay_sheet(analysis, source)),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        study_instance_uid=header.StudyInstanceUID,
        patient_orientation=("L", "F"),
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        **naming("overlay", 9002, analysis, header),
    )
    # highdicom insists on an orientation, which a sheet of tiles does not have.
    capture.PatientOrientation = []
    capture.Laterality = analysis.laterality or ""
    capture.BurnedInAnnotation = "YES"
    reference = Dataset()
    reference.ReferencedSOPClassUID = header.SOPClassUID
    reference.ReferencedSOPInstanceUID = header.SOPInstanceUID
    capture.SourceImageSequence = [reference]
    return copy_patient(capture, header)


def overlay_sheet(analysis: Analysis, source: Source) -> Image.Image:
    tiles = _tiles(analysis, source)
    lines = [part for line in conclusion(analysis) for part in textwrap.wrap(line, 96)]
    top, row_height = LINE * (len(lines) + 1), tiles[0][1].height + LINE
    sheet = Image.new("RGB", (COLUMNS * TILE, top + row_height * math.ceil(len(tiles) / COLUMNS)))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for index, line in enumerate(lines):
        draw.text((8, 8 + index * LINE), line, "white", font)
    for index, (caption, tile) in enumerate(tiles):
        left, upper = index % COLUMNS * TILE, top + index // COLUMNS * row_height
        draw.text((left + 8, upper + 2), caption, "white", font)
        sheet.paste(tile, (left, upper + LINE))
    return sheet


def _tiles(analysis: Analysis, source: Source) -> list[tuple[str, Image.Image]]:
    maps = [
        (finding, finding.map, finding.map.frame or 1)
        for name, finding in analysis.findings.items()
        if finding.map and finding.present and name != NORMAL
    ]
    shown = (analysis.deciding_frames or [1])[0]
    wanted = {shown, *(frame for *_, frame in maps)}
    pictures = enumerate(islice(source.frames(), max(wanted)), 1)
    canvases = {frame: Canvas(picture, TILE) for frame, picture in pictures if frame in wanted}

    def captioned(text: str, frame: int) -> str:
        return f"{text}, B-scan {frame}" if source.count > 1 else text

    eye = f"{SIDES[analysis.laterality].meaning} eye" if analysis.laterality else "Eye not stated"
    return [
        (captioned(eye, shown), canvases[shown].image),
        *(
            (
                captioned(f"{finding.display}: {finding.probability:.2f}", frame),
                canvases[frame].draw(read_levels(drawn), drawn.box),
            )
            for finding, drawn, frame in maps
        ),
    ]
