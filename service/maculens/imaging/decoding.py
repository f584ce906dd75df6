"""Bytes to upright 8-bit pixels."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from maculens.errors import DamagedImage, EmptyUpload, ImageTooLarge, MultipleFrames, NotAnImage

FORMATS = ("JPEG", "PNG", "TIFF")
MAX_PIXELS = 64_000_000
# The short side that a JPEG is first decoded to: enough to route it, and for most models.
FIRST_SIDE = 448


@dataclass(frozen=True)
class Picture:
    """An upright image in mode L or RGB. A JPEG's may be smaller than the original."""

    image: Image.Image
    width: int
    height: int
    data: bytes

    @property
    def reduction(self) -> float:
        return self.width / self.image.width


def decode(data: bytes, *, short_side: int = FIRST_SIDE, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a file, skipping the detail of a JPEG that `short_side` pixels don't need."""
    if not data:
        raise EmptyUpload("The upload is empty. Send the image as the body or as the field 'file'.")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        width, height = image.size
        if width * height > max_pixels:
            raise Image.DecompressionBombError
        # A camera's JPEG may hold a preview as a second frame; only other formats hold volumes.
        if image.format in ("PNG", "TIFF") and getattr(image, "is_animated", False):
            raise MultipleFrames("The file holds several frames. Send one image in each file.")
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) in (
            5,
            6,
            7,
            8,
        )
        image.draft(None, (short_side, short_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if turned:
            width, height = height, width
        return Picture(_eight_bit(image), width, height, data)
    except UnidentifiedImageError:
        raise NotAnImage("The upload is not a JPEG, PNG or TIFF image.") from None
    except Image.DecompressionBombError:
        raise ImageTooLarge(
            f"The image has more than {max_pixels / 1e6:g} megapixels. Send a smaller one."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError):
        raise DamagedImage("The image is truncated or damaged. Export it again.") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _rescale(image)
    if image.has_transparency_data:
        visible = image.convert("RGBA")
        image = Image.new("RGB", image.size)
        image.paste(visible, mask=visible)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _rescale(image: Image.Image) -> Image.Image:
    # Image.convert would clip at 255, and no file says reliably how many of its bits are used.
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    values -= min(values.min(), 0)
    values *= 255 / (values.max() or 1)
    return Image.fromarray(values.round(out=values).astype(np.uint8))
