"""DICOM pixel data to pictures as a viewer shows them, one frame at a time."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    as_pixel_options,
    get_decoder,
)

from maculens.errors import UnsupportedEncoding
from maculens.imaging.depth import between, eight_bit
from maculens.imaging.dicom import codec
from maculens.imaging.raster import FIRST_SIDE, decode_jpeg, decode_jpeg_2000, decoding
from maculens.imaging.source import Limits, Picture

_COLOUR_SPACES = (
    *("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"),
    *("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"),
)


def _scaled_decoder(header: Dataset) -> Callable[[bytes, int], Picture] | None:
    """For frames that are plain colour files, which can be decoded at a reduced scale."""
    syntax, space = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    if syntax == uid.JPEGBaseline8Bit and space in ("YBR_FULL", "YBR_FULL_422"):
        return partial(decode_jpeg, exif=False)
    wavelets = syntax in (uid.JPEG2000, uid.JPEG2000Lossless) and header.BitsStored == 8
    return decode_jpeg_2000 if wavelets and space in ("RGB", "YBR_ICT", "YBR_RCT") else None


def decode_frames(
    header: Dataset, body: bytes, start: int, vr: str, count: int, limits: Limits
) -> Iterator[Picture]:
    stream = io.BytesIO(body)
    stream.seek(start)
    with decoding(limits):
        pictures = _arrays(header, stream, vr)
        if decode := _scaled_decoder(header):
            frames = generate_frames(stream, number_of_frames=count)
            shape = (header.Rows, header.Columns, 3)
            pictures = (decode(codec.checked(frame, shape), FIRST_SIDE) for frame in frames)
        # Strict both ways: a frame beyond those declared might be the diseased one.
        for _, picture in zip(range(count), pictures, strict=True):
            yield picture


def _arrays(header: Dataset, stream: io.BytesIO, vr: str) -> Iterator[Picture]:
    syntax = header.file_meta.TransferSyntaxUID
    known = syntax in (*codec.SYNTAXES, *uid.UncompressedTransferSyntaxes, uid.RLELossless)
    if not known or header.PhotometricInterpretation not in _COLOUR_SPACES:
        raise UnsupportedEncoding(
            "The DICOM transfer syntax or colour space is not supported. Export it uncompressed."
        )
    options = as_pixel_options(header, pixel_keyword="PixelData", pixel_vr=vr)
    options.setdefault("planar_configuration", 0)
    plugin = codec.NAME if syntax in codec.SYNTAXES else ""
    # Raw, because pydicom converts YBR in floats, which is slow and large.
    for samples, made in get_decoder(syntax).iter_array(
        stream, raw=True, decoding_plugin=plugin, **options
    ):
        image = _displayed(samples, header, str(made["photometric_interpretation"]))
        yield Picture(image, *image.size)


def _displayed(samples: NDArray[Any], header: Dataset, space: str) -> Image.Image:
    if space.startswith("MONOCHROME"):
        levels = _windowed(samples, header)
        return Image.fromarray(~levels if space == "MONOCHROME1" else levels)
    if space == "PALETTE COLOR":
        samples = apply_color_lut(samples, header)[..., :3]
    mode = "YCbCr" if space.startswith("YBR_FULL") else "RGB"
    levels = np.ascontiguousarray(eight_bit(samples))
    image = Image.frombuffer(mode, (header.Columns, header.Rows), levels, "raw", mode, 0, 1)
    return image if mode == "RGB" else image.convert("RGB")


def _windowed(samples: NDArray[Any], header: Dataset) -> NDArray[np.uint8]:
    """Rescale, then window (PS3.3 C.11). MONOCHROME1 is inverted after both."""
    if "ModalityLUTSequence" in header:
        samples = apply_modality_lut(samples, header)
    elif (
        slope := float(header.get("RescaleSlope") or 1),
        shift := float(header.get("RescaleIntercept") or 0),
    ) != (1, 0):
        samples = samples * np.float32(slope) + np.float32(shift)
    if header.get("VOILUTSequence"):
        return eight_bit(apply_voi(samples.astype(np.int32), header))
    centre, width = (
        np.ravel(header.get(keyword))[0] for keyword in ("WindowCenter", "WindowWidth")
    )
    if centre is None or not width:
        return eight_bit(samples)
    return between(samples, centre - width / 2, centre + width / 2 - 1)
