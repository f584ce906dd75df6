"""Which kind of retinal picture this can be, and the picture without what surrounds it.

Whether it is a retina at all is left to the bundle's gate.
"""

from dataclasses import replace
from statistics import median

import cv2
import numpy as np

from maculens.imaging.b_scan import tidy_b_scan
from maculens.imaging.false_colour import from_rainbow, rainbow_scale, without_drawing
from maculens.imaging.header import Modality
from maculens.imaging.photograph import tidy_photograph
from maculens.imaging.source import Picture, Pixels, Refusal

FILTERED = Refusal(
    "filtered",
    "unsupported",
    "The picture has been filtered so that only its fine detail is left, on grey. "
    "Send the photograph as the camera saved it.",
)


def recognise(picture: Picture) -> tuple[Modality, Picture]:
    if picture.pixels.ndim == 2:
        return "oct", tidy_b_scan(picture)[0]
    sample = np.asarray(
        cv2.resize(picture.pixels, (48, 48), interpolation=cv2.INTER_NEAREST), np.uint8
    )
    if _is_filtered(sample):
        return "fundus", replace(picture, refusal=FILTERED)
    if (scale := rainbow_scale(sample)) is not None:
        return "oct", _as_b_scan(picture, from_rainbow(picture.pixels, scale))[0]
    red, green, blue = sample.reshape(-1, 3).T.astype(np.int16)
    level, lowest = (
        np.maximum(np.maximum(red, green), blue),
        np.minimum(np.minimum(red, green), blue),
    )
    coloured = (level > 12) & (level - lowest > 4 + level // 16)
    # Neither a black nor a white margin, nor a surround of one grey.
    grey = ~coloured & (level > 12) & (lowest < 245) & (np.abs(level - level[0]) > 2)
    failed_exposure = (coloured | grey).mean() < 0.01  # which the fundus gate can name
    if not failed_exposure and coloured.sum() < 0.4 * grey.sum():
        return "oct", _as_b_scan(picture, without_drawing(picture.pixels))[0]
    photograph = tidy_photograph(picture)
    if photograph.refusal and grey.mean() > 0.1:  # it may be the locator beside a scan
        scan, found = _as_b_scan(picture, without_drawing(picture.pixels))
        if found and scan.width > 0.5 * picture.width:
            return "oct", scan
    return "fundus", photograph


def _as_b_scan(picture: Picture, grey: Pixels) -> tuple[Picture, bool]:
    return tidy_b_scan(replace(picture, pixels=grey, enlarge=None))


def _is_filtered(sample: Pixels) -> bool:
    """Subtracting the local colour leaves every neighbourhood mid-grey, in every channel."""
    middle = sample[12:36, 12:36]
    blocks = cv2.resize(middle, (3, 3), interpolation=cv2.INTER_AREA).astype(np.int16)
    return bool(median(np.abs(blocks - 128).max(2).ravel().tolist()) < 10 and middle.std() > 1)
