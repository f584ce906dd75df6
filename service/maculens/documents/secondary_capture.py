"""A result as a picture that any viewer shows: the conclusion, the image and each finding's map."""

import math
import textwrap

from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont
from pydicom.uid import SecondaryCaptureImageStorage

from maculens.analysis import wording
from maculens.documents.dicom_file import DicomFile, dicom_file, reference
from maculens.documents.maps import OVERLAY_SIDE, read_levels
from maculens.documents.series import image_series
from maculens.documents.visit import Image

COLUMNS, LINE, MARGIN = 2, 26, 8
LETTERS = 46  # across a tile


def secondary_capture(image: Image) -> DicomFile:
    sheet, header = overlay_sheet(image), image.header
    content = {
        "Modality": "OT",
        "ConversionType": "WSD",
        "ImageType": "DERIVED\\SECONDARY",
        "PatientOrientation": "",
        "Laterality": image.instance.laterality or "",
        "BurnedInAnnotation": "YES",
        "SourceImageSequence": [reference(header.sop_class, header.instance_uid)],
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": "RGB",
        "PlanarConfiguration": 0,
        "Rows": sheet.height,
        "Columns": sheet.width,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "PixelData": sheet.tobytes(),
    }
    return dicom_file(
        SecondaryCaptureImageStorage, image_series("findings", image), header, content
    )


def overlay_sheet(image: Image) -> Pillow.Image:
    assert image.result
    tiles = [(textwrap.wrap(caption, LETTERS), tile) for caption, tile in _tiles(image)]
    lines = [
        part
        for line in wording.conclusion(image.result)
        for part in textwrap.wrap(line, 2 * LETTERS)
    ]
    top, captions = LINE * (len(lines) + 1), LINE * max(len(caption) for caption, _ in tiles)
    row_height = captions + max(tile.height for _, tile in tiles) + MARGIN
    size = (COLUMNS * OVERLAY_SIDE, top + row_height * math.ceil(len(tiles) / COLUMNS))
    sheet = Pillow.new("RGB", size)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)

    def write(text: list[str], left: int, upper: int) -> None:
        for index, line in enumerate(text):
            draw.text((left + MARGIN, upper + index * LINE), line, "white", font)

    write(lines, 0, MARGIN)
    for index, (caption, tile) in enumerate(tiles):
        left, upper = index % COLUMNS * OVERLAY_SIDE, top + index // COLUMNS * row_height
        write(caption, left, upper)
        sheet.paste(tile, (left, upper + captions))
    return sheet


def _tiles(image: Image) -> list[tuple[str, Pillow.Image]]:
    eye = wording.EYES[image.instance.laterality]
    tiles = [(image.captioned(eye, image.shown_frame), image.canvases[image.shown_frame].image)]
    for finding in image.concerning():
        if drawn := finding.map:
            frame, words = drawn.frame or 1, wording.about_finding(finding)
            marked = image.canvases[frame].draw(read_levels(drawn), drawn.box)
            tiles.append((image.captioned(words, frame), marked))
    return tiles
