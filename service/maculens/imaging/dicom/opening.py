"""A DICOM file's header, read within the limits, and the place of its pixels."""

import io
import zlib
from typing import Any

from pydicom import Dataset, FileMetaDataset, filereader, uid
from pydicom.dataelem import RawDataElement

from maculens.errors import NoPixels, OwnResult, UploadTooLarge
from maculens.imaging.dicom import tags
from maculens.imaging.dicom.pixels import decode_frames
from maculens.imaging.raster import FIRST_SIDE, decoding
from maculens.imaging.source import Limits, Source

# Parsing costs microseconds an element, so a file made of nothing else would hold a worker.
MAX_HEADER_READS = 500_000
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


class _CountedReads(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > MAX_HEADER_READS:
            raise UploadTooLarge("The DICOM header has too many elements.")
        return super().read(size)


def read_header(data: bytes, limits: Limits) -> tuple[Dataset, io.BytesIO]:
    """The elements before the pixels, and a stream that stands at whatever follows them."""
    with decoding(limits):
        stream = _CountedReads(data)
        filereader.read_preamble(stream, force=True)
        meta = filereader.read_dataset(
            stream, False, True, stop_when=lambda tag, *_: tag.group != 2
        )
        syntax = meta.get("TransferSyntaxUID")
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            # dcmread would inflate without a bound.
            inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
                memoryview(data)[stream.tell() :], limits.image_bytes + 1
            )
            limits.check_bytes(len(inflated), volume=False)
            stream = _CountedReads(inflated)
        header = filereader.read_dataset(
            stream,
            syntax in (None, uid.ImplicitVRLittleEndian),  # pydicom corrects a wrong guess
            syntax != uid.ExplicitVRBigEndian,
            stop_when=lambda tag, *_: tag >= 0x7FE00008,
        )
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = syntax or _SYNTAXES[header.original_encoding]  # type: ignore[index]
        return header, stream


def open_dicom(data: bytes, limits: Limits) -> Source:
    header, stream = read_header(data, limits)
    with decoding(limits):
        if tags.is_own_result(header):
            raise OwnResult(
                "This object is a Maculens result. Send the image that it was made from."
            )
        tags.parse_identity(header)
        start, vr = _find_pixels(header, stream)
        width, height = int(header.Columns), int(header.Rows)
        count = int(header.get("NumberOfFrames") or 1)
        if min(width, height, count) < 1:
            raise ValueError
        limits.check_pixels(width, height, count)
        body = stream.getvalue()
        jpeg = header.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
        reduction = min(max(min(width, height) // FIRST_SIDE, 1), 8) if jpeg else 1
        return Source(
            data,
            width,
            height,
            count,
            frames=lambda: decode_frames(header, body, start, vr, count, limits),
            decoded_pixels=width * height // reduction**2,
            header=header,
            laterality=tags.laterality(header),
            modality=tags.modality(header),
            unsupported=tags.why_unsupported(header),
        )


def _find_pixels(header: Dataset, stream: io.BytesIO) -> tuple[int, str]:
    """Where the value of Pixel Data starts, and its VR."""
    implicit, little = header.original_encoding
    found: list[tuple[int, Any]] = []

    def at_pixels(tag: int, vr: str | None, _: int) -> bool:
        if tag == 0x7FE00010:
            found.append((stream.tell(), vr or "OW"))
        return bool(found)

    for _ in filereader.data_element_generator(stream, bool(implicit), bool(little), at_pixels, 0):
        pass
    if found:
        return found[0]
    # A file that was cut off must fail, where a report or a PDF is acknowledged and skipped.
    last = next(reversed(list(header.elements())), None)
    cut = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < 0xFFFFFFFF
    if cut or "SeriesInstanceUID" not in header:
        raise EOFError
    raise NoPixels("The DICOM object has no pixel data. Send the photograph or the scan itself.")
