"""A picture to a model's input, by the named steps of its manifest.

Stored bundles name these steps, so what a step does never changes: add a new name instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt

from maculens.imaging.source import Picture

Pixels = NDArray[np.uint8]
Box = tuple[int, int, int, int]


class Preprocessing(BaseModel):
    """Crop, resize to `width` x `height`, then filter."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Literal["RGB", "L"]
    width: PositiveInt
    height: PositiveInt
    crop: Literal["none", "field_of_view", "flat_margins"] = "none"
    filters: tuple[Literal["blank_white_borders", "scale_by_percentiles"], ...] = ()


@dataclass(frozen=True)
class Prepared:
    """A model's input (height, width, channels), and the part of the original that it shows."""

    pixels: Pixels
    box: Box


def prepare(picture: Picture, steps: Preprocessing) -> Prepared:
    image, box = _crop(picture, steps)
    shortfall = min(steps.width / (box[2] - box[0]), steps.height / (box[3] - box[1]))
    if shortfall > 1.05 and picture.enlarge:
        # A wide margin, or a large model: the reduced JPEG has too few pixels on the retina.
        picture = picture.enlarge(math.ceil(min(image.size) * shortfall))
        image, box = _crop(picture, steps)
    resized = image.resize((steps.width, steps.height), Image.Resampling.BILINEAR, box, 3.0)
    pixels = np.atleast_3d(np.asarray(resized))
    for name in steps.filters:
        pixels = _FILTERS[name](pixels)
    x, y = picture.width / image.width, picture.height / image.height
    left, top, right, bottom = box
    return Prepared(pixels, (round(left * x), round(top * y), round(right * x), round(bottom * y)))


def _crop(picture: Picture, steps: Preprocessing) -> tuple[Image.Image, Box]:
    image = picture.image if picture.image.mode == steps.mode else picture.image.convert(steps.mode)
    box = _CROPS[steps.crop](np.asarray(image.getchannel(0)))
    return image, box or (0, 0, image.width, image.height)


def _field_of_view(red: Pixels) -> Box | None:
    """The lit disc of a fundus photograph, without the camera's notch or burnt-in text."""
    dark, bright = np.percentile(red[::8, ::8], (2, 99))
    floor = min(dark, 24)
    lit = red > int(floor + max(6, 0.08 * (bright - floor)))
    if not lit.any():
        return None
    left, right = _widest_run(lit.sum(axis=0, dtype=np.int32))
    top, bottom = _widest_run(lit[:, left:right].sum(axis=1, dtype=np.int32))
    return left, top, right, bottom


def _widest_run(counts: NDArray[np.int32]) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(counts > 0.08 * counts.max(), prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]
    widest = np.argmax(ends - starts)
    return int(starts[widest]), int(ends[widest])


def _flat_margins(grey: Pixels) -> Box | None:
    """A B-scan without the plain frame that an export or a screenshot puts around it."""
    columns = np.flatnonzero(np.ptp(grey, axis=0) > 24)
    if not columns.size:
        return None
    left, right = int(columns[0]), int(columns[-1]) + 1
    rows = np.flatnonzero(np.ptp(grey[:, left:right], axis=1) > 4)
    if not rows.size:
        return None
    # A denoised scan's vitreous is flat too, and cutting it off would stretch the retina.
    height = min(max(int(rows[-1] - rows[0]) + 1, round(0.6 * (right - left))), len(grey))
    top = int(np.clip((rows[0] + rows[-1] + 1 - height) // 2, 0, len(grey) - height))
    return left, top, right, top + height


def _blank_white_borders(pixels: Pixels) -> Pixels:
    """Give the white wedges that alignment leaves at a B-scan's edges the background's level."""
    white = pixels[..., 0] > 235
    border = np.zeros_like(white)
    for source, target in ((white, border), (white.T, border.T)):
        for step in (1, -1):
            if source[::step][0].any():
                target[::step] |= np.logical_and.accumulate(source[::step])
    if not border.any() or border.all():
        return pixels
    background = np.uint8(np.percentile(pixels[~border][::7], 30))
    for view in (border, border.T) * 2:  # resizing has blurred the wedge's edge
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return np.where(border[..., None], background, pixels)


def _scale_by_percentiles(pixels: Pixels) -> Pixels:
    """Put the background near black and the brightest layer near white, whatever the scanner."""
    low, high = np.percentile(pixels[::2, ::2], (20, 99.7))
    levels = 12 + (np.arange(256) - low) * 225 / max(high - low, 16)
    scaled: Pixels = levels.clip(0, 255).round().astype(np.uint8)[pixels]
    return scaled


_CROPS: dict[str, Callable[[Pixels], Box | None]] = {
    "none": lambda _: None,
    "field_of_view": _field_of_view,
    "flat_margins": _flat_margins,
}
_FILTERS = {
    "blank_white_borders": _blank_white_borders,
    "scale_by_percentiles": _scale_by_percentiles,
}
