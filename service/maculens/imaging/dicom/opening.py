"""A DICOM file's header, read within the limits, and the place of its pixels."""

import io
import re
import struct
import zlib
from typing import NamedTuple

from pydicom import filereader, uid

from maculens.errors import NoPixels, OwnResult, UploadTooLarge
from maculens.imaging.dicom.elements import FileElements
from maculens.imaging.dicom.pixels import PixelData, frames_of
from maculens.imaging.dicom.tags import header_of
from maculens.imaging.faults import decoding
from maculens.imaging.header import Header
from maculens.imaging.source import Limits, Source

# Parsing costs microseconds an element, so a file made of nothing else would hold a worker.
MOST_READS = 300_000  # two or three for each element
MOST_ITEMS = 30_000
DEEPEST = 32
_TOO_MUCH = "The DICOM header has more than 100,000 elements or 30,000 sequence items."
_TOO_DEEP = f"The DICOM header's sequences are nested more than {DEEPEST} deep."
_UNDEFINED = 0xFFFFFFFF
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


class _CountedReads(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > MOST_READS:
            raise UploadTooLarge(_TOO_MUCH)
        return super().read(size)


class _File(NamedTuple):
    header: Header
    pixels: PixelData | None
    cut: bool
    """It ends inside its header."""


def read_header(data: bytes, limits: Limits) -> Header:
    return _read(data, limits).header


def open_dicom(data: bytes, limits: Limits) -> Source:
    header, pixels, cut = _read(data, limits)
    if header.own:
        raise OwnResult("This object is a Maculens result. Send the image that it was made from.")
    with decoding(limits):
        if cut:
            raise EOFError
        if not pixels:
            raise NoPixels(
                "The DICOM object has no pixel data. Send the photograph or the scan itself."
            )
        frames = frames_of(pixels, limits)
    return Source((data,), *frames, header)


def _read(data: bytes, limits: Limits) -> _File:
    with decoding(limits):
        stream = _CountedReads(data)
        filereader.read_preamble(stream, force=True)
        meta = filereader.read_dataset(
            stream, False, True, stop_when=lambda tag, *_: tag.group != 2
        )
        syntax = FileElements(meta).text("TransferSyntaxUID")
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            # dcmread would inflate without a bound.
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
                memoryview(data)[stream.tell() :], limits.image_bytes + 1
            )
            limits.check_bytes(len(data), volume=False)
            stream = _CountedReads(data)
        found, ends, little = [], [stream.tell()], syntax != uid.ExplicitVRBigEndian

        def at_pixels(tag: int, vr: str | None, length: int) -> bool:
            if tag == 0x7FE00010:
                found.append((stream.tell(), length, vr or "OW"))
            elif length != _UNDEFINED:
                ends.append(stream.tell() + length)
            return bool(found)

        implicit = syntax in ("", uid.ImplicitVRLittleEndian)  # pydicom corrects a wrong guess
        try:
            dataset = filereader.read_dataset(stream, implicit, little, stop_when=at_pixels)
        except (RecursionError, OSError) as error:  # pydicom turns any error in an item into one
            causes = (error, error.__context__)
            if any(isinstance(cause, RecursionError) for cause in causes):
                raise UploadTooLarge(_TOO_DEEP) from None
            raise UploadTooLarge(_TOO_MUCH) if stream.reads > MOST_READS else error from None
        _check_items(memoryview(data)[ends[0] : stream.tell()], "<" if little else ">")
        tags = FileElements(dataset)
        header = header_of(tags)
        if not found:
            return _File(header, None, ends[-1] > len(data) or not header.series_uid)
        syntax = syntax or _SYNTAXES[dataset.original_encoding]  # type: ignore[index]
        return _File(header, PixelData(tags, syntax, data, *found[-1]), False)


def _check_items(header: memoryview, order: str) -> None:
    """A sequence of defined length is parsed only on first use, so its cost is counted here."""
    item, end = (re.escape(struct.pack(f"{order}HH", 0xFFFE, each)) for each in (0xE000, 0xE00D))
    ends: list[int] = []
    items = 0
    for count, tag in enumerate(re.finditer(b"(?s)(%b|%b)(....)" % (item, end), header)):
        while ends and ends[-1] <= tag.start():
            ends.pop()
        (length,) = struct.unpack(f"{order}I", tag[2])
        if 0x0D in tag[1]:
            del ends[-1:]
        else:
            ends.append(tag.end() + length)
            items += 1
        if len(ends) > DEEPEST or max(items, count / 2) > MOST_ITEMS:
            raise UploadTooLarge(_TOO_DEEP if len(ends) > DEEPEST else _TOO_MUCH)
