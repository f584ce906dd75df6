"""A picture to a model's input, by the named steps of its manifest.

Stored bundles name these steps, so what a step does never changes: add a new name instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt

from maculens.imaging.samples import percentiles, resized, runs
from maculens.imaging.source import Box, Picture, Pixels, Refusal


class Preprocessing(BaseModel):
    """Crop, resize to `width` x `height`, then filter."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Literal["RGB", "L"]
    width: PositiveInt
    height: PositiveInt
    crop: Literal["none", "field_of_view", "flat_margins"] = "none"
    resize: Literal["bilinear", "smoothed"] = "bilinear"
    filters: tuple[Literal["blank_white_borders", "scale_by_percentiles"], ...] = ()


@dataclass(frozen=True)
class Prepared:
    """A model's input (height, width, channels), and the part of the original that it shows."""

    pixels: Pixels
    box: Box
    refusal: Refusal | None = None

    @property
    def fineness(self) -> NDArray[np.float32]:
        """The original's pixels for each of these, up to 1: small is not the same as blurred."""
        left, top, right, bottom = self.box
        share = (right - left) * (bottom - top) / math.prod(self.pixels.shape[:2])
        return np.array([[min(share, 1) ** 0.5]], np.float32)


def prepare(picture: Picture, steps: Preprocessing) -> Prepared:
    pixels, box = _crop(picture, steps)
    shortfall = min(steps.width / (box[2] - box[0]), steps.height / (box[3] - box[1]))
    if shortfall > 1.05 and picture.enlarge:
        # A wide margin, or a large model: the reduced JPEG has too few pixels on the retina.
        picture = picture.enlarge(math.ceil(min(picture.pixels.shape[:2]) * shortfall))
        pixels, box = _crop(picture, steps)
    pixels = np.atleast_3d(_RESIZES[steps.resize](pixels, box, (steps.width, steps.height)))
    for name in steps.filters:
        pixels = _FILTERS[name](pixels)
    scale = (picture.width / picture.pixels.shape[1], picture.height / picture.pixels.shape[0]) * 2
    left, top, right, bottom = (
        round(edge * by) + shift
        for edge, by, shift in zip(box, scale, picture.origin * 2, strict=True)
    )
    return Prepared(pixels, (left, top, right, bottom), picture.refusal)


def _crop(picture: Picture, steps: Preprocessing) -> tuple[Pixels, Box]:
    same = (picture.pixels.ndim == 3) == (steps.mode == "RGB")
    pixels = picture.pixels if same else np.asarray(picture.image.convert(steps.mode))
    first = pixels if pixels.ndim == 2 else cv2.extractChannel(pixels, 0)
    return pixels, _CROPS[steps.crop](np.asarray(first)) or (0, 0, pixels.shape[1], len(pixels))


def _bilinear(pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, box, 3.0))


def _smoothed(pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
    return resized(pixels[box[1] : box[3], box[0] : box[2]], size)


def lit_level(red: Pixels) -> int:
    """The level above which a sample of a photograph's red channel is retina, and not surround."""
    dark, bright = percentiles(red, 2, 99)
    floor = min(dark, 24)
    return int(floor + max(6, 0.08 * (bright - floor)))


def _field_of_view(red: Pixels) -> Box | None:
    """The lit disc of a fundus photograph, without the camera's notch or burnt-in text."""
    lit = cv2.threshold(red, lit_level(red[::8, ::8]), 1, cv2.THRESH_BINARY)[1]
    if not cv2.hasNonZero(lit):
        return None
    left, right = _widest_run(cv2.reduce(lit, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel())
    rows = cv2.reduce(lit[:, left:right], 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S)
    top, bottom = _widest_run(rows.ravel())
    return left, top, right, bottom


def _widest_run(counts: NDArray[Any]) -> tuple[int, int]:
    return max(runs(counts > 0.08 * counts.max()), key=lambda run: run[1] - run[0])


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
    low, high = percentiles(pixels[::2, ::2], 20, 99.7)
    levels = 12 + (np.arange(256) - low) * 225 / max(high - low, 16)
    return np.atleast_3d(cv2.LUT(pixels, levels.clip(0, 255).round().astype(np.uint8)))


_CROPS: dict[str, Callable[[Pixels], Box | None]] = {
    "none": lambda _: None,
    "field_of_view": _field_of_view,
    "flat_margins": _flat_margins,
}
_RESIZES = {"bilinear": _bilinear, "smoothed": _smoothed}
_FILTERS = {
    "blank_white_borders": _blank_white_borders,
    "scale_by_percentiles": _scale_by_percentiles,
}
