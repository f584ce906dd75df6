"""JPEG and JPEG 2000 streams: what their headers claim, and decoding at a reduced scale."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image, Jpeg2KImagePlugin

from maculens.imaging.faults import decoding
from maculens.imaging.orientation import orientation_in, upright
from maculens.imaging.samples import opaque, picture_of
from maculens.imaging.source import Picture, Pixels

# The short side that a JPEG is first decoded to: enough to route it, and for most models.
FIRST_SIDE = 448
JPEG_START, CODESTREAM = b"\xff\xd8\xff", b"\xff\x4f\xff\x51"
MOST_SEGMENTS = 2000
_FRAMES, _SCAN, _JFIF, _EXIF, _ADOBE = (
    (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xF7),
    0xDA,
    0xE0,
    0xE1,
    0xEE,
)
_METADATA = {*range(_EXIF, _ADOBE), 0xEF, 0xFE}
Shape = tuple[int, int, int]


class Jpeg(NamedTuple):
    shape: Shape
    """Rows, columns and samples."""
    plain: bool
    """It is lossy with 8 bits, as cameras write it."""
    names_colours: bool
    """A marker, its components' names or their subsampling say whether it is RGB or YCbCr."""
    orientation: int
    head: bytes
    """Its segments without their metadata, a fault in which would stop Pillow."""
    scan: int
    """Where the coded pixels begin."""


def read_jpeg(data: bytes, start: int = 0) -> Jpeg:
    at, kept, orientation, marked, frame = start + 2, [b"\xff\xd8"], 1, False, b""
    for _ in range(MOST_SEGMENTS):
        at = data.index(b"\xff", at)
        marker, length = struct.unpack_from(">xBH", data, at)
        if marker in (0, 0xFF):  # padding
            at += 1
            continue
        if marker == _SCAN:
            break
        segment, at = data[at : at + 2 + length], at + 2 + length
        if marker == _EXIF and segment[4:10] == b"Exif\0\0" and orientation == 1:
            orientation = orientation_in(segment[4:])
        if marker not in _METADATA:
            kept.append(segment)
        marked |= marker in (_JFIF, _ADOBE)
        frame = segment if marker in _FRAMES else frame
    else:
        raise ValueError
    bits, rows, columns, samples = struct.unpack_from(">BHHB", frame, 4)
    marked |= frame[10:17:3] == b"RGB" or frame[11] != 0x11
    plain = bits == 8 and frame[1] not in (0xC3, 0xF7)
    return Jpeg((rows, columns, samples), plain, marked, orientation, b"".join(kept), at)


def further_jpegs(data: bytes, first: Jpeg) -> Iterator[int]:
    """Where each further picture starts, without previews and the gain maps of phones."""
    at, (rows, columns, samples) = first.scan, first.shape
    # Few files have another start marker, and numpy rules one out six times as fast as `find`.
    pairs = (np.frombuffer(data, "<u2", (len(data) - odd) // 2, odd) for odd in (at, at + 1))
    if not any((each == 0xD8FF).any() for each in pairs):
        return
    for _ in range(MOST_SEGMENTS):
        if (start := data.find(JPEG_START, at)) < 0:
            return
        at = start + 1
        with suppress(ValueError, IndexError, struct.error):
            other = read_jpeg(data, start)
            at, (height, width, depth) = other.scan, other.shape
            if depth >= samples and height * width >= 0.2 * rows * columns:
                yield start
    raise ValueError


def codestream_shape(stream: bytes) -> Shape:
    start = stream.index(CODESTREAM)  # ISO 15444-1 A.5.1
    right, bottom, left, top, samples = struct.unpack_from(">4I16xH", stream, start + 8)
    return bottom - top, right - left, samples


def reduction(shape: Shape) -> int:
    """How many times fewer pixels a JPEG's first decoding has."""
    return int(4 ** (min(max(min(shape[:2]) // FIRST_SIDE, 1), 8).bit_length() - 1))


def check_complete(pixels: Pixels) -> None:
    """libjpeg paints the rest of a cut stream mid-grey if an end marker follows, and only warns."""
    if (pixels[-1] == 128).all() and not (pixels[0] == 128).all():
        raise EOFError


@decoding()
def decode_jpeg(data: bytes, jpeg: Jpeg, short_side: int = FIRST_SIDE) -> Picture:
    """Decode at the smallest of the JPEG's own scales that has `short_side` pixels."""
    stream = io.BytesIO(jpeg.head + memoryview(data)[jpeg.scan :])
    image = Image.open(stream, formats=["JPEG"])
    image.decodermaxblock = len(data)
    image.draft(None, (short_side, short_side))
    pixels = np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
    check_complete(pixels)
    height, width = jpeg.shape[:2] if jpeg.orientation < 5 else jpeg.shape[1::-1]
    enlarge = partial(decode_jpeg, data, jpeg) if image.height < jpeg.shape[0] else None
    return Picture(upright(pixels, jpeg.orientation), width, height, enlarge)


@decoding()
def decode_jpeg_2000(data: bytes, short_side: int = FIRST_SIDE) -> Picture:
    """Leave out the finest wavelet levels, which take nearly all of the time."""
    image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
    width, height = image.size
    start = data.index(CODESTREAM)
    levels = data[data.index(b"\xff\x52", start) + 9]  # 15444-1 A.6.1
    halvings = min(max(min(width, height) // short_side, 1).bit_length() - 1, levels)
    # Pillow rounds the reduced size to the nearest and OpenJPEG upwards; it fails if they differ.
    while any(0 < side % 2**halvings < 2**halvings / 2 for side in (width, height)):
        halvings -= 1
    image.reduce = halvings
    if image.mode in ("L", "RGB") and data[start + 42] == 7:  # eight unsigned bits
        with suppress(OSError):  # Pillow reads tile by tile, which fails on GDCM's tiled streams
            picture = Picture(np.asarray(image), width, height)
            return replace(picture, enlarge=partial(decode_jpeg_2000, data) if halvings else None)
    return picture_of(opaque(imagecodecs.jpeg2k_decode(data)))
