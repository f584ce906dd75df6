"""TIFF files, whose pages are a volume's B-scans."""

import io
import re
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from maculens.errors import DamagedImage
from maculens.imaging.faults import decoding
from maculens.imaging.orientation import upright
from maculens.imaging.samples import opaque, picture_of
from maculens.imaging.source import Limits, Picture, Pixels, Source

_NEW_SUBFILE_TYPE = 254
Tiff = TiffImagePlugin.TiffImageFile


def open_tiff(data: bytes, limits: Limits) -> Source:
    image = Tiff(io.BytesIO(data))
    pages = _pages(image, limits)
    image.seek(pages[0])
    size, stacked = image.size, _stacked(image, len(data)) if len(pages) == 1 else 1
    limits.check_pixels(*size, stacked)

    def frames() -> Iterator[Picture]:
        with decoding(limits):
            file = Tiff(io.BytesIO(data))
            for page in pages:
                file.seek(page)
                yield picture_of(_pixels(file, data, page))
            for index in range(1, stacked):
                file = Tiff(io.BytesIO(data))
                shift = index * sum(file.tag_v2[TiffImagePlugin.STRIPBYTECOUNTS])
                file.tile = [tile._replace(offset=tile.offset + shift) for tile in file.tile]
                yield picture_of(_pixels(file, data, 0))

    return Source((data,), *size, max(len(pages), stacked), frames, size[0] * size[1])


def _pages(image: Tiff, limits: Limits) -> list[int]:
    """Without thumbnails and the smaller copies of a pyramid."""
    sizes, reduced = {}, set()
    for page in range(limits.frames + 1):
        try:
            image.seek(page)
        except EOFError:
            break
        limits.check_pixels(*image.size, page + 1)
        sizes[page] = image.size
        if image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & 1:
            reduced.add(page)
    largest = max(sizes.values())
    if any(size != largest for page, size in sizes.items() if page not in reduced):
        raise DamagedImage("The TIFF's pages differ in size. Send each picture in its own file.")
    return [page for page, size in sizes.items() if size == largest]


def _stacked(image: Tiff, file_size: int) -> int:
    """ImageJ and tifffile may write one directory, with the other pictures after its own."""
    tags = image.tag_v2
    description = str(tags.get(TiffImagePlugin.IMAGEDESCRIPTION, ""))
    if declared := re.match(r"ImageJ=.*\nimages=(\d{1,9})", description, re.DOTALL):
        count = max(int(declared[1]), 1)
    elif '"truncated": true' in description:
        after = file_size - tags[TiffImagePlugin.STRIPOFFSETS][0]
        count = after // sum(tags[TiffImagePlugin.STRIPBYTECOUNTS])
    else:
        return 1
    if count > 1 and image.info["compression"] != "raw":
        raise EOFError
    return count


def _pixels(image: Tiff, data: bytes, page: int) -> Pixels:
    tags = image.tag_v2
    if image.mode.startswith("RGB") and 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ()):
        # Pillow keeps the high byte of 16-bit colour, which leaves 12-bit data nearly black.
        samples = imagecodecs.tiff_decode(data, page)
        if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
            samples = np.moveaxis(samples, 0, -1)
        return upright(opaque(samples), tags.get(ExifTags.Base.Orientation, 1))
    # Pillow inverts a white-is-zero TIFF only when it has 8 bits.
    inverted = image.mode[0] in "IF" and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    levels = opaque(samples_of(image))
    return ~levels if inverted else levels


def samples_of(image: Image.Image) -> NDArray[Any]:
    """Grey, RGB or RGBA, in the depth that the file has."""
    if image.mode not in ("L", "RGB") and image.mode[0] not in "IF":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)
