"""EXIF orientation."""

import cv2
import numpy as np
from PIL import ExifTags, Image

from maculens.imaging.source import Pixels

# OpenCV's flip code for each orientation. Those from 5 are transposed first.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def orientation_in(block: bytes) -> int:
    """A block that cannot be read says nothing, and does the pixels no harm."""
    exif = Image.Exif()
    try:
        exif.load(block)
        value = int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1
    return value if 1 <= value <= 8 else 1


def upright(pixels: Pixels, orientation: int) -> Pixels:
    turned = cv2.transpose(pixels) if orientation >= 5 else pixels
    return np.asarray(cv2.flip(turned, _FLIPS[orientation]) if orientation in _FLIPS else turned)
