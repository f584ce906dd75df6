"""The formats that Pillow reads."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, Jpeg2KImagePlugin, TiffImagePlugin

from maculens.errors import DamagedImage, RequestError
from maculens.imaging.depth import eight_bit
from maculens.imaging.source import Limits, Picture, Source

# The short side that a JPEG is first decoded to: enough to route it, and for most models.
FIRST_SIDE = 448
CODESTREAM = b"\xff\x4f\xff\x51"  # how a JPEG 2000 stream begins
_NEW_SUBFILE_TYPE = 254


@contextmanager
def decoding(limits: Limits) -> Iterator[None]:
    """Decoders raise almost anything on a damaged file, and their messages may quote it."""
    try:
        yield
    except (RequestError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise limits.too_many_pixels() from None
    except Exception:
        raise DamagedImage("The image is truncated or damaged. Export it again.") from None


def open_raster(data: bytes, format: str, limits: Limits) -> Source:
    with decoding(limits):
        image = Image.open(io.BytesIO(data), formats=[format])
        width, height = image.size
        limits.check_pixels(width, height)
        pages = _pages(image, limits) if format == "TIFF" else range(1)
        if format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
            raise DamagedImage(
                "The file is an animation. Send one image, or a DICOM or TIFF volume."
            )
        image.verify()  # finds a truncated PNG without decoding it
        image.draft(None, (FIRST_SIDE, FIRST_SIDE))

    def frames() -> Iterator[Picture]:
        with decoding(limits):
            if format in SCALED:
                yield SCALED[format](data, FIRST_SIDE)
                return
            file = Image.open(io.BytesIO(data), formats=[format])
            for page in pages:
                file.seek(page)
                upright = _upright(_load(file, data, page))
                # The next page is decoded into the same memory.
                yield Picture(upright.copy() if len(pages) > 1 else upright, *upright.size)

    return Source(data, width, height, len(pages), frames, image.width * image.height)


def _pages(image: Image.Image, limits: Limits) -> list[int]:
    """A TIFF's pages, without its thumbnails and the smaller copies of a pyramid."""
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    sizes = {}
    for page in range(limits.frames + 1):
        try:
            image.seek(page)
        except EOFError:
            break
        limits.check_pixels(*image.size, page + 1)
        if not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & 1:
            sizes[page] = image.size
    if len(set(sizes.values())) > 1:
        raise DamagedImage("The TIFF's pages differ in size. Send each picture in its own file.")
    return list(sizes) or [0]


@decoding(Limits())
def decode_jpeg(data: bytes, short_side: int, *, exif: bool = True) -> Picture:
    """Decode at the smallest of the JPEG's own scales that has `short_side` pixels."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=["JPEG"])
    width, height = image.size
    image.draft(None, (short_side, short_side))
    stored = image.size
    image.load()
    _check_complete(image)
    if not exif:  # inside DICOM, where viewers show the pixels as they are stored
        image.getexif().clear()
    image = _upright(image)
    picture = Picture(image, *((width, height) if image.size == stored else (height, width)))
    return (
        replace(picture, enlarge=partial(decode_jpeg, data, exif=exif))
        if stored[0] < width
        else picture
    )


@decoding(Limits())
def decode_jpeg_2000(data: bytes, short_side: int) -> Picture:
    """Leave out the finest wavelet levels, which take nearly all of the time."""
    image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
    width, height = image.size
    levels = data[data.index(b"\xff\x52", data.index(CODESTREAM)) + 9]  # 15444-1 A.6.1
    halvings = min(max(min(width, height) // short_side, 1).bit_length() - 1, levels)
    # Pillow rounds the reduced size to the nearest and OpenJPEG upwards; it fails if they differ.
    while any(0 < side % 2**halvings < 2**halvings / 2 for side in (width, height)):
        halvings -= 1
    image.reduce = halvings
    try:
        image.load()
    except OSError:  # Pillow reads tile by tile, which fails on the tiled streams of GDCM
        whole = Image.fromarray(eight_bit(imagecodecs.jpeg2k_decode(data)))
        return Picture(_upright(whole), width, height)
    image.reduce = 0  # the setting hides the method of the same name, which resize calls
    enlarge = partial(decode_jpeg_2000, data) if halvings else None
    return Picture(_upright(image), width, height, enlarge)


SCALED: dict[str, Callable[[bytes, int], Picture]] = {
    "JPEG": decode_jpeg,
    "JPEG2000": decode_jpeg_2000,
}


def _check_complete(image: Image.Image) -> None:
    """libjpeg paints the rest of a cut stream mid-grey if an end marker follows, and only warns."""
    width, height = image.size
    first, last = (np.asarray(image.crop((0, y, width, y + 1))) for y in (0, height - 1))
    if (last == 128).all() and not (first == 128).all():
        raise EOFError


def _load(image: ImageFile.ImageFile, data: bytes, page: int) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    tags = getattr(image, "tag_v2", {})
    deep_png = image.format == "PNG" and ";16" in str(image.tile)
    if image.mode != "RGB" or not (deep_png or 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ())):
        image.load()
        return image

    samples = imagecodecs.png_decode(data) if deep_png else imagecodecs.tiff_decode(data, page)
    if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        samples = np.moveaxis(samples, 0, -1)
    deep = Image.fromarray(eight_bit(samples[..., :3]))
    if not deep_png:
        deep.getexif()[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
    deep.info.update(image.info)
    return deep


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        levels = eight_bit(np.asarray(image))
        # Pillow inverts a white-is-zero TIFF only when it has 8 bits.
        inverted = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return Image.fromarray(~levels if inverted else levels)
    if image.has_transparency_data:
        visible = image.convert("RGBA")
        image = Image.new("RGB", image.size)
        image.paste(visible, mask=visible)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
