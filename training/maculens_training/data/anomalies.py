"""Healthy B-scans, redrawn as what the label tables lack.

No table has every disease, and without drawn ones an unknown disease would get the nearest name.
Most tables' healthy scans cross the fovea, and without others its absence would look like disease.
"""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from maculens.imaging.source import Pixels

Line = Any  # a row for each column


def beside_fovea(pixels: Pixels, rng: Generator) -> Pixels:
    """One side of the scan, levelled and mirrored to fill the width, and crossed by vessels."""
    image: Any = pixels[..., 0].astype(np.float32)
    if (found := _surfaces(image)) is None:
        return pixels
    height, width = image.shape
    x, rows = np.arange(width), np.arange(height)[:, None]
    side = int(width * rng.uniform(0.28, 0.4))
    along = rng.uniform(0, 2 * side) + x * rng.uniform(0.55, 1)
    columns = 8 + np.abs(along % (2 * side) - side)
    columns = columns if rng.random() < 0.5 else width - 1 - columns
    # Mirroring a slope would leave a kink in the pigment epithelium, as a disease does.
    slope = np.polyval(np.polyfit(x, found[1], 3), columns)
    slope -= slope.mean()
    across, down = (part.astype(np.float32) for part in np.broadcast_arrays(columns, rows + slope))
    image = cv2.remap(image, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    top, floor = (np.interp(columns, x, line) - slope for line in found)
    count = rng.integers(7)
    offsets = (x[:, None] - rng.uniform(0, width, count)) / rng.uniform(1, 5, count)
    vessels = (np.exp(-(offsets**2)) * rng.uniform(0.4, 1, count)).max(1, initial=0)
    depth = (rows - top) / (floor - top)
    image *= 1 - 0.8 * vessels * np.minimum(5 * depth - 1.2, 2.5 - depth).clip(0, 1)
    image = _moved(image, top, floor, top - _smooth(vessels, 2) * rng.uniform(0, 7))
    return np.asarray(image.clip(0, 255), np.uint8)[..., None]


def with_anomaly(pixels: Pixels, rng: Generator) -> Pixels | None:
    """None if the retina's surfaces cannot be found."""
    image: Any = pixels[..., 0].astype(np.float32)
    if (found := _surfaces(image)) is None:
        return None
    top, floor = found
    thickness = floor - top
    x = np.linspace(-1, 1, len(top))
    bump = np.exp(-(((x - rng.uniform(-0.35, 0.35)) / rng.uniform(0.15, 0.6)) ** 2))
    kind = rng.choice(5, p=[0.65, 0.11, 0.08, 0.09, 0.07])
    if kind == 0:
        image = _with_membrane(image, top, floor, bump, rng)
    elif kind == 1:  # the vitreous pulls the retina into a tent
        apex = x[bump.argmax()]
        tent = np.exp(-np.abs(x - apex) / rng.uniform(0.06, 0.2))
        lifted = top - np.median(thickness) * tent * rng.uniform(0.6, 1.5)
        image = _moved(image, top, floor, lifted)
        _draw(
            image, lifted.min() - np.abs(x - apex) * rng.uniform(5, 60), np.full(len(x), 0.6), rng
        )
    elif kind == 2:  # atrophy
        image = _moved(
            image, top, floor, top + thickness * (2 * bump).clip(0, 1) * rng.uniform(0.45, 0.7)
        )
    else:  # the outer layers are lost, or the inner ones swollen and white
        depth = (np.arange(len(image))[:, None] - top) / thickness
        centre, reach = ((0.78, 0.17), (0.3, 0.3))[kind - 3]
        where = np.exp(-(((depth - centre) / reach) ** 4)) * (2 * bump).clip(0, 1)
        level = rng.uniform(*((35, 60), (190, 235))[kind - 3])
        image += where * (level - cv2.GaussianBlur(image, (0, 0), 1.2))
    return np.asarray(image.clip(0, 255), np.uint8)[..., None]


def _with_membrane(image: Any, top: Line, floor: Line, bump: Line, rng: Generator) -> Any:
    """It pulls the pit flat and thickens the retina, and spans the folds that it makes."""

    def waves(shortest: float, longest: float) -> Line:
        line = _smooth(rng.normal(0, 1, len(top)), rng.uniform(shortest, longest))
        return line / line.std()

    flat = _smooth(cv2.erode(top[None], np.ones((1, 91), np.uint8))[0], 15)
    swelling = rng.uniform(0, 0.9) ** 1.5
    taut = top + (flat - top) * rng.uniform(0.4, 1) - np.median(floor - top) * bump * swelling
    taut = _smooth(taut, 5)
    covered = _smooth((bump > 0.5) | (waves(30, 60) > rng.uniform(-1.5, 0.3)), 6)
    wrinkles = waves(1.5, 4).clip(0) * rng.uniform(0, 2.5)
    clefts = (waves(6, 18) - rng.uniform(0, 1)).clip(0, 1.3) * rng.uniform(2, 8)
    image = _moved(image, top, floor, taut + covered * (wrinkles + clefts))
    if swelling < 0.55 or rng.random() < 0.7:  # a dome is disease even where no membrane shows
        _draw(image, taut, covered * (0.85 + 0.15 * waves(2, 10)).clip(0, 1), rng)
    return image


def _smooth(line: Line, reach: float) -> Line:
    return cv2.GaussianBlur(line[None].astype(np.float32), (0, 0), reach)[0]


def _surfaces(image: Any) -> tuple[Line, Line] | None:
    """The inner surface and the pigment epithelium, the lowest bright layer, if they are plain."""
    smooth = cv2.GaussianBlur(image, (0, 0), 4, sigmaY=1.5)
    highest = smooth.max(0)
    top = (smooth > 0.4 * highest).argmax(0)
    floor = len(image) - (smooth > 0.8 * highest)[::-1].argmax(0)

    def steady(rows: Line, reach: int) -> Line:
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(rows, reach, "edge"), 2 * reach + 1
        )
        return _smooth(np.median(windows, axis=1), 2)

    inner = steady(top, 6)
    outer = np.maximum(steady(floor, 30), inner + 4)
    even = np.abs(np.diff(inner[20:-20])).max(initial=0) <= 6
    usual = np.median(outer - inner)
    inner = np.minimum(inner, outer - 0.6 * usual)  # the pit's own surface is often too dim to find
    return (inner, outer) if even and 14 < usual < 0.4 * len(image) else None


def _moved(image: Any, top: Line, floor: Line, surface: Line) -> Any:
    """With the inner surface moved, and the layers under it stretched to follow."""
    rows = np.arange(len(image), dtype=np.float32)[:, None]
    fixed = floor - 0.28 * np.median(floor - top)
    pull = ((fixed - rows) / np.maximum(fixed - surface, 2)).clip(0, 1)
    down = (rows + pull * (top - surface)).astype(np.float32)
    across = np.broadcast_to(np.arange(len(top), dtype=np.float32), down.shape).copy()
    return cv2.remap(image, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _draw(image: Any, line: Line, strength: Line, rng: Generator) -> None:
    cover = np.exp(-(((np.arange(len(image))[:, None] - line) / rng.uniform(0.8, 2)) ** 2))
    level = rng.uniform(150, 255) * rng.uniform(1 - rng.uniform(0, 0.35), 1, image.shape)
    image += cover * strength * (level - image).clip(0)
