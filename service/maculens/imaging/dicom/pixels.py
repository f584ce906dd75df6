"""How DICOM pixel data is laid out. Where the bytes plainly contradict a tag, the bytes count."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import imagecodecs
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder

from maculens.errors import UnsupportedEncoding, UploadTooLarge
from maculens.imaging import jpeg
from maculens.imaging.dicom.display import COLOUR_SPACES, displayed
from maculens.imaging.dicom.elements import FileElements
from maculens.imaging.faults import decoding
from maculens.imaging.source import Limits, Picture

MOST_FRAGMENTS = 100_000
_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_COMPRESSED = (*_JPEG, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes, uid.RLELossless)
_ITEM = b"\xfe\xff\x00\xe0"
# DICOM allows no JP2 wrapper, but some writers add one.
_FRAME_STARTS = (jpeg.JPEG_START, jpeg.CODESTREAM, b"\0\0\0\x0cjP")


class PixelData(NamedTuple):
    tags: FileElements
    syntax: str
    body: bytes
    start: int
    length: int
    vr: str

    def declared(self, keyword: str, default: int = 0) -> int:
        return int(self.tags.number(keyword) or default)

    @property
    def space(self) -> str:
        return self.tags.text("PhotometricInterpretation").upper()


class Frames(NamedTuple):
    width: int
    height: int
    total: int
    decode: Callable[[], Iterator[Picture]]
    decoded_pixels: int


def frames_of(pixels: PixelData, limits: Limits) -> Frames:
    known = pixels.syntax in (*_COMPRESSED, *uid.UncompressedTransferSyntaxes)
    if not known or pixels.space not in COLOUR_SPACES:
        raise UnsupportedEncoding(
            "The DICOM transfer syntax or colour space is not supported. Export it uncompressed."
        )
    limits.check_pixels(*map(pixels.declared, ("Columns", "Rows", "NumberOfFrames")))
    wrapped = pixels.length == 0xFFFFFFFF or pixels.body.startswith(_ITEM, pixels.start)
    frames = _compressed(pixels, limits) if wrapped else _native(pixels, limits)
    # Too few is a cut file. More than were declared are all read: one might be the diseased one.
    if min(frames[:3]) < 1 or frames.total < pixels.declared("NumberOfFrames"):
        raise EOFError
    limits.check_pixels(*frames[:3])
    return frames


def _native(pixels: PixelData, limits: Limits) -> Frames:
    rows, columns, bits = map(pixels.declared, ("Rows", "Columns", "BitsAllocated"))
    plane, declared = rows * columns * bits // 8, pixels.declared("NumberOfFrames", 1)
    if pixels.start + pixels.length > len(pixels.body) + 1:  # the pad byte may be missing
        raise EOFError
    planes, spare = divmod(pixels.length, plane)
    end = pixels.start + planes * plane
    if spare > max(plane // 16, 8) and pixels.body[end : end + spare].strip(b"\0"):
        raise EOFError  # the start of a further frame
    samples, space = pixels.declared("SamplesPerPixel", 1), pixels.space
    colour = space.startswith(("RGB", "YBR"))
    stored = samples
    if planes == declared and (colour or samples > 1):
        stored = samples = 1
    elif colour and planes == 3 * declared:
        stored = samples = 3
    elif space == "YBR_FULL_422":
        stored, samples = 2, 3
    count, rest = divmod(planes, stored)
    if rest:
        raise EOFError
    options = _options(pixels, samples)
    if stored == 2:
        options["photometric_interpretation"] = space
    big = pixels.syntax == uid.ExplicitVRBigEndian
    decoder = get_decoder(uid.ExplicitVRBigEndian if big else uid.ExplicitVRLittleEndian)

    def decode() -> Iterator[Picture]:
        size = stored * plane
        for start in range(pixels.start, pixels.start + count * size, size):
            with decoding(limits):
                frame = memoryview(pixels.body)[start : start + size + (big and size % 2)]
                array = decoder.as_array(frame, raw=True, **options)[0]
                yield displayed(array, pixels.tags, space)

    return Frames(columns, rows, count, decode, rows * columns * max(bits // 8, 1))


def _options(pixels: PixelData, samples: int) -> dict[str, Any]:
    """For pydicom's decoders, which are to leave the colours alone."""
    bits = pixels.declared("BitsAllocated")
    return {
        "rows": pixels.declared("Rows"),
        "columns": pixels.declared("Columns"),
        "samples_per_pixel": samples,
        "bits_allocated": bits,
        "bits_stored": min(pixels.declared("BitsStored", bits), bits),
        "pixel_representation": pixels.declared("PixelRepresentation"),
        "photometric_interpretation": "RGB" if samples == 3 else "MONOCHROME2",
        "planar_configuration": pixels.declared("PlanarConfiguration"),
        "number_of_frames": 1,
        "view_only": True,
        "pixel_keyword": "PixelData",
        "pixel_vr": pixels.vr,
        "correct_unused_bits": pixels.declared("BitsStored", bits) < bits,
    }


def _compressed(pixels: PixelData, limits: Limits) -> Frames:
    frames = _fragments(pixels)
    limits.check_pixels(1, 1, len(frames))
    if pixels.syntax == uid.RLELossless:
        shape = (pixels.declared("Rows"), pixels.declared("Columns"), 1)
        read, reduction = partial(_from_rle, pixels), 1
    else:
        first = b"".join(frames[0])
        if first.startswith(jpeg.JPEG_START):
            head = jpeg.read_jpeg(first)
            shape, reduction = head.shape, jpeg.reduction(head.shape) if head.plain else 1
        else:
            shape, reduction = jpeg.codestream_shape(first), 1
        read = partial(_from_stream, pixels, shape)

    def decode() -> Iterator[Picture]:
        for fragments in frames:
            with decoding(limits):
                yield read(b"".join(fragments))

    return Frames(shape[1], shape[0], len(frames), decode, shape[0] * shape[1] // reduction)


def _fragments(pixels: PixelData) -> list[list[memoryview]]:
    """Each frame's fragments, found by the markers that begin a stream (PS3.5 A.4)."""
    body, at, frames = pixels.body, pixels.start, list[list[memoryview]]()
    for index in range(MOST_FRAGMENTS):
        if not body.startswith(_ITEM, at):
            return frames
        start = at + 8
        at = start + struct.unpack_from("<I", body, at + 4)[0]
        if at > len(body):
            raise EOFError
        begins = body.startswith(_FRAME_STARTS, start, at)
        if begins or (index and at > start and pixels.syntax == uid.RLELossless):
            frames.append([])
        if begins or (index and at > start):  # the first item is the table of offsets
            frames[-1].append(memoryview(body)[start:at])
    raise UploadTooLarge(f"The DICOM pixel data has more than {MOST_FRAGMENTS:,} fragments.")


def _from_rle(pixels: PixelData, stream: bytes) -> Picture:
    samples = stream[0] * 8 // pixels.declared("BitsAllocated")  # a segment for each byte
    options = _options(pixels, samples)
    decoder = get_decoder(uid.RLELossless)
    array = decoder.as_array(encapsulate([stream]), raw=True, decoding_plugin="pydicom", **options)
    return displayed(array[0], pixels.tags, pixels.space)


def _from_stream(pixels: PixelData, shape: jpeg.Shape, stream: bytes) -> Picture:
    """A decoder allocates what a stream claims, and pads one that was cut short."""
    head = jpeg.read_jpeg(stream) if stream.startswith(jpeg.JPEG_START) else None
    ended = stream.rfind(b"\xff\xd9", head.scan if head else 0)
    if (head.shape if head else jpeg.codestream_shape(stream)) != shape or ended < 0:
        raise EOFError
    space, colour = pixels.space, shape[2] == 3
    samples: NDArray[Any]
    if not head:
        stream = stream[stream.index(jpeg.CODESTREAM) : ended + 2]
        transformed = stream[stream.index(b"\xff\x52") + 8]  # 15444-1 A.6.1
        if colour and (transformed or not space.startswith("YBR_FULL")):
            if pixels.declared("BitsStored") <= 8:
                return jpeg.decode_jpeg_2000(stream)
            space = "RGB"
        samples = imagecodecs.jpeg2k_decode(stream)
    elif any(jpeg.further_jpegs(stream, head)):
        raise EOFError  # two frames in one fragment
    elif colour and head.plain and (head.names_colours or space.startswith("YBR")):
        # Viewers show the pixels as they are stored, whatever EXIF block they carry.
        return jpeg.decode_jpeg(stream, head._replace(orientation=1))
    elif pixels.syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(stream[: ended + 2])
    else:
        # Naming one space twice turns libjpeg's guesswork off.
        name = "RGB" if colour else "GRAYSCALE"
        samples = imagecodecs.jpeg8_decode(stream, colorspace=name, outcolorspace=name)
        jpeg.check_complete(samples)
    if pixels.declared("PixelRepresentation") and samples.dtype.kind == "u":
        unused = 8 * samples.itemsize - min(pixels.declared("BitsStored"), 8 * samples.itemsize)
        samples = (samples << unused).view(f"i{samples.itemsize}") >> unused
    return displayed(samples, pixels.tags, space)
