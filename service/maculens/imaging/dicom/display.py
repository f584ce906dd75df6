"""A frame's samples as a viewer shows them."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from maculens.imaging.dicom.elements import FileElements
from maculens.imaging.samples import between, eight_bit, percentiles, picture_of, shifted
from maculens.imaging.source import Picture, Pixels, Refusal

COLOUR_SPACES = (
    *("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"),
    *("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"),
)
NEARLY_BLACK = Refusal(
    "dark",
    "ungradable",
    "The photograph is nearly black. Either it is underexposed, or the file holds fewer bits than "
    "its Bits Stored declares. Check the export, or retake it with more flash.",
)


def displayed(samples: NDArray[Any], tags: FileElements, space: str) -> Picture:
    if samples.ndim == 2 and space == "PALETTE COLOR":
        return picture_of(eight_bit(apply_color_lut(samples, tags.dataset)[..., :3]))
    if samples.ndim == 2:
        grey = _windowed(samples, tags)
        return picture_of(~grey if space == "MONOCHROME1" else grey)
    # Converters put 8-bit pictures into 16 bits unscaled. No real exposure is that dark.
    brightest = 255 if samples.itemsize == 1 else int(samples.max())
    depth = 8 if brightest < 256 else int(tags.number("BitsStored") or 16)
    levels: Any = samples if samples.dtype == np.uint8 else shifted(samples, depth)
    if _is_ybr(levels, space):
        levels = cv2.cvtColor(np.ascontiguousarray(levels[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)
    picture = picture_of(levels)
    return replace(picture, refusal=NEARLY_BLACK) if brightest < 2 ** (depth - 4) else picture


def _is_ybr(levels: Pixels, space: str) -> bool:
    """Decompressing often changes the colours and not the tag. Black tells the two apart."""
    sample = levels[:: max(len(levels) // 32, 1), :: max(levels.shape[1] // 32, 1)].reshape(-1, 3)
    others = sample[sample[:, 0] < 12, 1:].astype(np.int16)
    if len(others) > 0.01 * len(sample):
        if (others < 32).all(1).mean() > 0.8:
            return False
        if (np.abs(others - 128) < 12).all(1).mean() > 0.8:
            return True
    return space.startswith("YBR_FULL")


def _windowed(samples: NDArray[Any], tags: FileElements) -> Pixels:
    """Rescale, then window (PS3.3 C.11). MONOCHROME1 is inverted after both."""
    stored = samples
    slope, shift = tags.number("RescaleSlope") or 1, tags.number("RescaleIntercept") or 0
    if tags.items("ModalityLUTSequence"):
        samples = apply_modality_lut(samples, tags.dataset)
    elif (slope, shift) != (1, 0):
        samples = samples * np.float32(slope) + np.float32(shift)
    if tags.items("VOILUTSequence"):
        return eight_bit(apply_voi(samples.astype(np.int32), tags.dataset))
    centre, width = tags.number("WindowCenter"), tags.number("WindowWidth")
    if centre is not None and width and width > 1:
        levels = between(samples, centre - width / 2, centre + width / 2 - 1)
        darkest, middle, brightest = percentiles(levels[::4, ::4], 0.5, 50, 99.5)
        # A window that was meant for another depth shows next to nothing.
        if brightest - darkest > 32 and (middle < 255 or samples.dtype == np.uint8):
            return levels
    return eight_bit(stored if slope > 0 and not tags.items("ModalityLUTSequence") else samples)
