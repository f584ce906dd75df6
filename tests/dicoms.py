"""Eye DICOM for tests."""

import io
import itertools
import os
import shutil
import subprocess

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from generated import volume

NAME = "Müller^Jürgen"
STUDY = "1.2.826.0.1.3680043.8.498.1"
_COUNTER = itertools.count(100_000)


def dataset(pixels, *, bits=None, space=None, **elements):
    """A photograph from colour pixels, and a scan or a volume from grey ones."""
    pixels = np.asarray(pixels)
    colour = pixels.shape[-1] == 3
    made = Dataset()
    made.SpecificCharacterSet = "ISO_IR 100"
    made.SOPClassUID = (
        uid.OphthalmicPhotography8BitImageStorage
        if colour
        else uid.OphthalmicTomographyImageStorage
    )
    made.StudyInstanceUID, made.SeriesInstanceUID = STUDY, f"{STUDY}.2.{next(_COUNTER)}"
    made.PatientName, made.PatientID, made.AccessionNumber = NAME, "P-4711", "A-0815"
    made.IssuerOfPatientID = "Klinik Süd"
    made.StudyID, made.StudyDate, made.StudyTime = "1", "20260102", "101500"
    made.set_pixel_data(
        pixels, space or ("RGB" if colour else "MONOCHROME2"), bits or 8 * pixels.itemsize
    )
    # Random UIDs vary in length, which would move the bytes that seeded tests mutate.
    made.SOPInstanceUID = f"{STUDY}.1.{next(_COUNTER)}"
    made.update(elements)
    return made


def item(**elements):
    """A sequence of one item."""
    made = Dataset()
    made.update(elements)
    return [made]


def saved(made, **options):
    file = io.BytesIO()
    dcmwrite(file, made, **(options or {"enforce_file_format": True}))
    return file.getvalue()


def dicom(pixels, **options):
    return saved(dataset(pixels, **options))


def both_eyes(left, right):
    """One file with the B-scans of two eyes."""
    sides = "L" * len(left) + "R" * len(right)
    frames = [item(FrameAnatomySequence=item(FrameLaterality=side))[0] for side in sides]
    return dicom(volume(left + right), PerFrameFunctionalGroupsSequence=frames)


def encapsulated(pixels, syntax, streams, **options):
    made = dataset(pixels, **options)
    made.file_meta = FileMetaDataset()
    made.file_meta.TransferSyntaxUID = syntax
    made.PixelData = encapsulate(streams)
    return saved(made)


def related(*files, boundary="b" * 73):
    """A STOW-RS request as Orthanc sends it: a long, unquoted boundary and no final CRLF."""
    parts = (
        f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + f + b"\r\n"
        for f in files
    )
    return {
        "content": iter([*parts, f"--{boundary}--".encode()]),
        "headers": {
            "content-type": f'multipart/related; type="application/dicom"; boundary={boundary}'
        },
    }


def tool(name, *arguments, check=True, **variables):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    return subprocess.run(
        [name, *map(str, arguments)],
        check=check,
        capture_output=True,
        timeout=60,
        env=os.environ | variables,
    )
