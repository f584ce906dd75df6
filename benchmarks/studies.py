"""DICOM files for the benchmarks, and a way to put them in the PACS of MACULENS_PACS_URL."""

import io
import os
from typing import Any

import httpx2
import numpy as np
from PIL import Image
from pydicom import Dataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from served import related


def dicom(
    pixels: Any, syntax: str = "", stream: bytes = b"", space: str = "", **tags: str
) -> bytes:
    made, file = Dataset(), io.BytesIO()
    made.SOPClassUID, made.PatientID = uid.SecondaryCaptureImageStorage, "TEST"
    made.StudyInstanceUID, made.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    made.set_pixel_data(pixels, "RGB" if pixels.shape[-1] == 3 else "MONOCHROME2", 8)
    made.update(tags)
    if syntax:
        made.file_meta.TransferSyntaxUID, made.PhotometricInterpretation = uid.UID(syntax), space
        made.PixelData = encapsulate([stream])
    dcmwrite(file, made, enforce_file_format=True)
    return file.getvalue()


def wrapped(jpeg: bytes, **tags: str) -> bytes:
    shape = (*Image.open(io.BytesIO(jpeg)).size[::-1], 3)
    return dicom(np.zeros(shape, np.uint8), uid.JPEGBaseline8Bit, jpeg, "YBR_FULL_422", **tags)


def visit(jpegs: list[bytes]) -> tuple[str, list[bytes]]:
    """A study's UID, and its photographs, of each eye in turn."""
    study = uid.generate_uid()
    tags = {"StudyInstanceUID": study, "PatientID": f"TEST{study[-8:]}", "Modality": "OP"}
    return study, [wrapped(j, ImageLaterality="RL"[n % 2], **tags) for n, j in enumerate(jpegs)]


def store(files: list[bytes]) -> None:
    body, content_type = related(*files)
    url = f"{os.environ['MACULENS_PACS_URL']}/studies"
    httpx2.post(url, content=body, headers={"content-type": content_type}).raise_for_status()
