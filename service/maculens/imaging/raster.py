"""Ordinary picture files."""

import io
import struct
from collections.abc import Callable, Iterator

import imagecodecs
import numpy as np
from PIL import Image

from maculens.errors import DamagedImage, UploadTooLarge
from maculens.imaging import jpeg
from maculens.imaging.faults import decoding
from maculens.imaging.orientation import orientation_in, upright
from maculens.imaging.samples import opaque, picture_of
from maculens.imaging.source import Limits, Picture, Source
from maculens.imaging.tiff import open_tiff, samples_of

MOST_CHUNKS = 100_000
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_ANIMATION = "The file is an animation. Send one image, or a DICOM or TIFF volume."


def open_raster(data: bytes, format: str, limits: Limits) -> Source:
    with decoding(limits):
        if format == "JPEG":
            return _open_jpeg(data, limits)
        if format == "TIFF":
            return open_tiff(data, limits)
        size, decode = _png(data) if format == "PNG" else _other(data, format)
        limits.check_pixels(*size)

    def frames() -> Iterator[Picture]:
        with decoding(limits):
            yield decode()

    return Source((data,), *size, 1, frames, size[0] * size[1])


def _open_jpeg(data: bytes, limits: Limits) -> Source:
    first = jpeg.read_jpeg(data)
    starts = [*jpeg.further_jpegs(data, first)]
    if starts:
        entries = getattr(Image.open(io.BytesIO(data), formats=["JPEG"]), "mpinfo", {}).get(0xB002)
        if entries and all("Thumbnail" in each["Attribute"]["MPType"] for each in entries[1:]):
            starts = []
    pictures = [first, *(jpeg.read_jpeg(data, start) for start in starts)]
    for each in pictures:
        limits.check_pixels(each.shape[1], each.shape[0], len(pictures))
    rows, columns, _ = first.shape
    return Source(
        (data,),
        columns,
        rows,
        len(pictures),
        lambda: (jpeg.decode_jpeg(data, each) for each in pictures),
        rows * columns // jpeg.reduction(first.shape),
    )


def _png(data: bytes) -> tuple[tuple[int, int], Callable[[], Picture]]:
    """Pillow gives up at a bad checksum in a comment, and keeps only 8 bits of 16-bit colour."""
    at, orientation = 8, 1
    for _ in range(MOST_CHUNKS):
        length, kind = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"IEND")
        if kind == b"IEND":
            break
        if kind == b"acTL" and struct.unpack_from(">I", data, at + 8)[0] > 1:
            raise DamagedImage(_ANIMATION)
        if kind == b"eXIf":
            orientation = orientation_in(data[at + 8 : at + 8 + length])
        at += length + 12
    else:
        raise UploadTooLarge(f"The PNG has more than {MOST_CHUNKS:,} chunks. Save it again.")
    if data[12:16] != b"IHDR":
        raise ValueError
    if at <= len(data) < at + len(_PNG_END):  # the pixels may be whole without it
        data = data[:at] + _PNG_END
    width, height, bits = struct.unpack_from(">IIB", data, 16)

    def decode() -> Picture:
        room = np.empty(width * height * (8 if bits == 16 else 4), np.uint8)
        try:
            samples = imagecodecs.png_decode(data, out=room.data)  # type: ignore[arg-type]
        except Exception:
            room.resize(0, refcheck=False)  # imagecodecs 2026.3 never lets go of it after a failure
            raise
        return picture_of(upright(opaque(samples), orientation))

    return (width, height), decode


def _other(data: bytes, format: str) -> tuple[tuple[int, int], Callable[[], Picture]]:
    image = Image.open(io.BytesIO(data), formats=[format])
    if getattr(image, "is_animated", False):
        raise DamagedImage(_ANIMATION)
    orientation = orientation_in(image.info.get("exif", b""))

    def decode() -> Picture:
        if format == "JPEG2000":
            return jpeg.decode_jpeg_2000(data)
        if format == "WEBP":  # Pillow's decoder takes five times the picture's memory
            return picture_of(
                upright(opaque(np.asarray(imagecodecs.webp_decode(data))), orientation)
            )
        return picture_of(opaque(samples_of(Image.open(io.BytesIO(data), formats=[format]))))

    return image.size, decode
