"""Random changes that imitate other cameras, scanners and exports, and keep the labels true.

They work on bytes, with OpenCV. On a CPU, the same changes in torch cost a fifth of a step.
"""

import math
from collections.abc import Callable
from typing import Any

import cv2
import imagecodecs
import numpy as np
from numpy.random import Generator

from maculens.imaging.source import Pixels
from maculens_training.recipes.schema import Augmentation, Effect

Array = Any  # OpenCV drops the axis of a single channel
_LEVELS = np.arange(256, dtype=np.float32)[:, None, None] / 255


def augment(
    pixels: Pixels, settings: Augmentation, rng: Generator, masks: Pixels | None = None
) -> tuple[Pixels, Pixels]:
    """Change a picture, and move its masks with it. Both are height by width by channels."""

    def sometimes(name: Effect) -> bool:
        return bool(rng.random() < settings.effects.get(name, 0))

    image: Array = _replace_symbol(pixels, rng) if sometimes("symbol") else pixels
    # A scanner with less depth, or an export that is cropped, shows a taller retina.
    row = _brightest_row(pixels) if "closer" in settings.effects and sometimes("closer") else None
    move = _random_move(pixels.shape[:2], settings, rng, row, bend=sometimes("bend"))
    image = move(image)
    for name, effect in _EFFECTS.items():
        if sometimes(name):
            image = effect(np.atleast_3d(image), rng)
    if masks is None:
        return np.atleast_3d(image), np.zeros(0, np.uint8)
    moved = [move(mask) if mask.any() else mask for mask in np.moveaxis(masks, 2, 0).copy()]
    return np.atleast_3d(image), np.dstack(moved)


def _random_move(
    shape: tuple[int, ...], settings: Augmentation, rng: Generator, row: float | None, *, bend: bool
) -> Callable[[Array], Array]:
    def around_zero(reach: float) -> float:
        return rng.uniform(-reach, reach)

    size = np.array(shape[::-1])
    zoom, angle = around_zero(settings.zoom), math.radians(around_zero(settings.rotation))
    flips = rng.choice([-1, 1], 2) ** np.array([1, settings.vertical_flip])
    stretch = around_zero(settings.stretch) if row is None else -rng.uniform(0.25, 0.7)
    scaling = np.diag(flips * np.exp([zoom, zoom + stretch]))
    turning = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = turning @ [[1, around_zero(settings.shear)], [0, 1]] @ scaling
    centre = (size - 1) / 2
    middle = centre if row is None else np.array([centre[0], row])
    offset = middle - linear @ centre + size * rng.uniform(-settings.shift, settings.shift, 2)
    source = np.column_stack([linear, offset])  # where each pixel comes from
    if not bend:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return lambda image: cv2.warpAffine(image, source, size.tolist(), flags=flags)
    # A longer or shorter eye curves a B-scan.
    x, y = np.arange(size[0]), np.arange(size[1])[:, None]
    y = y + around_zero(0.3) * centre[1] * ((x / centre[0] - 1) ** 2 - 0.4)
    across, down = ((a * x + b * y + c).astype(np.float32) for a, b, c in source)
    return lambda image: cv2.remap(image, across, down, cv2.INTER_LINEAR)


def _brightest_row(pixels: Pixels) -> float:
    return float(np.median(cv2.blur(pixels[:, ::4], (5, 41)).argmax(0)))


def _replace_symbol(pixels: Pixels, rng: Generator) -> Pixels:
    """Swap the scan-direction symbol, which gives away the protocol, for a random one or none."""
    image, (height, width) = pixels.copy(), pixels.shape[:2]
    place = np.s_[int(height * 0.72) :, : int(width * 0.19)]
    corner = cv2.morphologyEx(image[place], cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    if rng.random() < 0.6:
        centre, radius = np.array(corner.shape[1::-1]) / 2, height * 0.065
        angle = rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)])
        arrow = 1.3 * radius * np.array([math.cos(angle), math.sin(angle)])
        level = (rng.uniform(70, 205),) * 3
        for draw, reach in ((cv2.rectangle, radius), (cv2.line, arrow)):
            start, end = (np.rint(centre + way * reach).astype(int).tolist() for way in (-1, 1))
            draw(corner, start, end, level)
    image[place] = np.atleast_3d(corner)
    return image


def _colour(image: Array, rng: Generator) -> Array:
    saturation, count = rng.uniform(0.6, 1.35), image.shape[2]
    return cv2.transform(image, saturation * np.eye(count) + (1 - saturation) / count)


def _shading(image: Array, rng: Generator) -> Array:
    field = (255 - 255 * rng.uniform(0.1, 0.5) * rng.random((4, 4))).astype(np.uint8)
    light = cv2.resize(field, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.multiply(image, cv2.merge([light] * image.shape[2]), scale=1 / 255)


def _glare(image: Array, rng: Generator) -> Array:
    """Stray light through a small pupil: a veil, a bright rim, and the lens's reflections."""
    x, y = np.ogrid[-1:1:128j, -1:1:128j]

    def distance(reach: float) -> Array:
        across, down = rng.uniform(-reach, reach, 2)
        return np.hypot(x - across, (y - down) * rng.uniform(0.85, 1.2))

    cover = rng.uniform(0.1, 0.6) * np.exp(-((distance(1) / rng.uniform(0.3, 1.2)) ** 2))
    if rng.random() < 0.5:
        rim = (distance(0.3) - rng.uniform(0.8, 1)) / rng.uniform(0.08, 0.4)
        cover += rng.uniform(0.3, 0.9) * rim.clip(0, 1)
    light = cover[..., None] * rng.uniform([190, 150, 120], 255)
    for _ in range(rng.choice(4, p=[0.5, 0.2, 0.2, 0.1])):
        spot = np.exp(-((distance(0.35) / rng.uniform(0.035, 0.1)) ** rng.uniform(2, 6)))
        light += spot[..., None] * rng.uniform(30, 130)  # white: a yellow one could be a lesion
    colours = light[..., : image.shape[2]].clip(0, 255).astype(np.uint8)
    veil = cv2.resize(colours, image.shape[1::-1])
    # Light adds less to what is bright already, and nothing outside the aperture.
    added = cv2.multiply(veil, cv2.bitwise_not(image), scale=1 / 255)
    return cv2.add(image, cv2.copyTo(added, (image[..., 0] > 12).view(np.uint8)))


def _curve(image: Array, gain: Array, gamma: Array) -> Array:
    return cv2.LUT(image, (255 * gain * _LEVELS**gamma).round().clip(0, 255).astype(np.uint8))


def _tone(image: Array, rng: Generator) -> Array:
    gamma = rng.uniform(-0.35, 0.35) + rng.uniform(-0.12, 0.12, image.shape[2])
    gain = rng.uniform(-0.3, 0.15) + rng.uniform(-0.15, 0.15, image.shape[2])
    return _curve(image, np.exp(gain), np.exp(gamma))


def _tint(image: Array, rng: Generator) -> Array:
    """A far gentler `tone`."""
    return _curve(image, rng.uniform(0.9, 1.1) + rng.uniform(-0.04, 0.04, image.shape[2]), 1)


def _palette(image: Array, rng: Generator) -> Array:
    """What is left of a rainbow scale that was turned back to grey: coarse, uneven levels."""
    curve = np.interp(_LEVELS, np.linspace(0, 1, 7), np.cumsum([0, *rng.dirichlet([5] * 6)]))
    steps = rng.integers(24, 96)
    return cv2.LUT(image, (255 * (curve * steps).round() / steps).astype(np.uint8))


def _denoise(image: Array, rng: Generator) -> Array:
    """A scanner that averages its frames, and cuts off the noise floor."""
    smooth = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.8), sigmaY=rng.uniform(0.3, 0.7))
    floor = rng.uniform(0, 30)
    return cv2.LUT(
        smooth, ((255 * _LEVELS - floor) * 255 / (255 - floor)).clip(0, 255).astype(np.uint8)
    )


def _noise(image: Array, rng: Generator) -> Array:
    # Speckle is strong in a B-scan, and sensor noise weak in a photograph.
    strength = rng.uniform(0, 16 if image.shape[2] == 1 else 3)
    grain = (strength * rng.standard_normal(image.shape[:2], np.float32)).astype(np.int16)
    return cv2.add(image, cv2.merge([grain] * image.shape[2]), dtype=cv2.CV_8U)


def _speckle(image: Array, rng: Generator) -> Array:
    """A scan of few frames, with its noise floor left in: coarse grain, strongest in the dark."""
    shape = (np.array(image.shape[:2]) / rng.uniform(1, 2.2, 2)).astype(int)
    grain = cv2.resize(rng.standard_normal(shape, np.float32), image.shape[1::-1])[..., None]
    floor, strength = rng.uniform(0, 25), rng.uniform(8, 32)
    return (
        (image + (floor + strength * grain) * (1 - image / np.float32(340)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def _aperture(image: Array, rng: Generator) -> Array:
    """A narrower field of view, cut at the top and bottom as many sensors cut it."""
    height, width = image.shape[:2]
    radius = 1 - rng.uniform(0, 0.08)
    axes = (width * radius, height * (radius + rng.uniform(0, 0.2)))
    opening = np.zeros((height, width), np.uint8)
    cv2.ellipse(opening, ((width / 2, height / 2), axes, 0), (1,), cv2.FILLED)
    return cv2.copyTo(image, opening)


def _resaved(image: Array, scale: float, rng: Generator) -> Array:
    """Another sensor size, sharpening and JPEG quality."""
    small = cv2.resize(cv2.GaussianBlur(image, (3, 3), 0.35 / scale), None, fx=scale, fy=scale)
    sharpness = rng.uniform(0.6, 2.2)
    small = cv2.addWeighted(small, sharpness, cv2.blur(small, (3, 3)), 1 - sharpness, 0)
    saved = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(small, int(rng.integers(65, 96))))
    return cv2.resize(saved, image.shape[1::-1])


_EFFECTS: dict[Effect, Callable[[Array, Generator], Array]] = {
    "colour": _colour,
    "denoise": _denoise,
    "shading": _shading,
    "glare": _glare,
    "tone": _tone,
    "tint": _tint,
    "noise": _noise,
    "speckle": _speckle,
    "palette": _palette,
    "aperture": _aperture,
    "resolution": lambda image, rng: _resaved(image, rng.uniform(0.55, 1.1), rng),
    "shrink": lambda image, rng: _resaved(image, rng.uniform(0.42, 0.55), rng),
}
