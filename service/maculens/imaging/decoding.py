"""Bytes to upright 8-bit pictures. The format is read from the bytes alone."""

import re
from contextlib import suppress

from maculens.errors import EmptyUpload, NotAnImage, RequestError
from maculens.imaging.header import Header
from maculens.imaging.heidelberg import open_vol
from maculens.imaging.raster import open_raster
from maculens.imaging.source import Limits, Picture, Source

SIGNATURE_BYTES = 132
_SIGNATURES = {
    # First, since a DICOM preamble may imitate a TIFF header.
    "DICOM": rb".{128}DICM|[\x02\x08]\x00[\x00-\x18]\x00([A-Z]{2}|.\x00\x00\x00)",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "WEBP": rb"RIFF.{4}WEBP",
    "VOL": rb"HSF-OCT-|ep-v\d",
    "PPM": rb"P[1-6]\s+[\d#]",
    "JPEG2000": rb"\xff\x4f\xff\x51|\x00\x00\x00\x0cjP  ",
}


def format_of(data: bytes) -> str | None:
    return next((name for name, s in _SIGNATURES.items() if re.match(s, data, re.DOTALL)), None)


def may_be_volume(data: bytes) -> bool:
    return format_of(data) in ("DICOM", "TIFF", "VOL")


def open_source(data: bytes, limits: Limits = Limits()) -> Source:  # noqa: B008
    """Read a file's header and check it against the limits, without decoding its pixels."""
    if not data:
        raise EmptyUpload("The upload is empty. Send the image as the body or as the field 'file'.")
    format = format_of(data)
    if format is None:
        raise NotAnImage(
            "The upload is not a DICOM, JPEG, PNG, TIFF, BMP, WebP, PPM, JPEG 2000 or "
            "Heidelberg .vol image."
        )
    if format == "DICOM":
        from maculens.imaging.dicom.opening import open_dicom

        source = open_dicom(data, limits)
    elif format == "VOL":
        source = open_vol(data, limits)
    else:
        source = open_raster(data, format, limits)
    limits.check_bytes(len(data), volume=source.count > 1)
    return source


def header_in(data: bytes, limits: Limits) -> Header:
    """As much as can be read. What is wrong with the file is found when it is opened."""
    with suppress(RequestError):
        if (format := format_of(data)) == "DICOM":
            from maculens.imaging.dicom.opening import read_header

            return read_header(data, limits)
        if format == "VOL":
            return open_vol(data, limits).header
    return Header()


def decode(data: bytes) -> Picture:
    """The first picture of a file."""
    return next(open_source(data).frames())
