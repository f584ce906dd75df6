"""A pydicom decoder plug-in on imagecodecs, for every JPEG family under permissive licences."""

import struct
from typing import Any

import imagecodecs
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

from maculens.imaging.raster import CODESTREAM

NAME = "maculens"
SYNTAXES = (
    *(uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1),
    *(uid.JPEGLSLossless, uid.JPEGLSNearLossless),
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
)
DECODER_DEPENDENCIES = dict.fromkeys(SYNTAXES, ("imagecodecs",))
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def checked(stream: bytes, shape: tuple[int, int, int]) -> bytes:
    """A decoder allocates what the stream claims, and pads a stream that was cut short."""
    ended = b"\xff\xd9" in stream.rstrip(b"\0")[-3:]
    if _claimed_shape(stream) != shape or not ended:
        raise ValueError("the stream is cut short, or is not what the header describes")
    # DICOM allows no JP2 wrapper, but some writers add one, with boxes that are wrong.
    return stream if stream.startswith(b"\xff\xd8") else stream[stream.index(CODESTREAM) :]


def _claimed_shape(stream: bytes) -> tuple[int, ...]:
    if not stream.startswith(b"\xff\xd8"):
        start = stream.index(CODESTREAM)  # ISO 15444-1 A.5.1
        right, bottom, left, top, samples = struct.unpack_from(">4I16xH", stream, start + 8)
        return bottom - top, right - left, samples
    at = 2
    for _ in range(1000):
        marker, length = struct.unpack_from(">xBH", stream, at)
        if marker in _FRAME_MARKERS:
            return struct.unpack_from(">HHB", stream, at + 5)
        at += 1 if marker == 0xFF else 2 + length
    return ()


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    checked(stream, (runner.rows, runner.columns, runner.samples_per_pixel))
    samples: NDArray[Any]
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        samples = imagecodecs.jpeg2k_decode(stream)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(stream)
    else:
        # Naming one space twice turns libjpeg's guesswork off, and leaves colour to pydicom.
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        samples = imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return samples.tobytes()


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(NAME, (__name__, "decode_frame"))
