"""Copies of a readable image, spoiled until nobody could grade them, and harmless look-alikes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageFilter

from maculens.imaging.header import Modality
from maculens_training.gate.drawing import add_noise, circular, smooth_field


class Defect(NamedTuple):
    detail: str
    spoil: Callable[[Image.Image, Generator], Image.Image]


def harmless(image: Image.Image, modality: Modality, rng: Generator) -> Image.Image:
    """The same operations in doses that leave the image readable, so that only the dose counts."""
    if modality == "oct":
        if rng.random() < 0.3:  # scanners that average frames have no speckle
            image = image.filter(ImageFilter.MedianFilter(3))
        if rng.random() < 0.3:
            floor = rng.uniform(10, 50)
            image = image.point(lambda level: max(level - floor, 0))
    elif rng.random() < 0.35:
        image = _aimed(image, rng.uniform(0.7, 0.95), rng.uniform(0, 0.06), rng)
    if rng.random() < 0.3:
        image = _blur(image, rng.uniform(0, 0.003))
    return image


def _blur(image: Image.Image, share: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(share * image.width))


def _veil(image: Image.Image, opacity: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    return Image.composite(Image.new(image.mode, image.size, colour), image, opacity)


def _dark(image: Image.Image, rng: Generator) -> Image.Image:
    # A camera's tone curve crushes the green that holds the detail, and leaves a red glow.
    crushed = _blur(image, rng.uniform(0, 0.007)).point(
        [*range(256)]
        + [round(level * share) for share in rng.uniform(0.15, 1, 2) for level in range(256)]
    )
    gain = min(rng.uniform(2, 17) / max(np.asarray(crushed.convert("L")).mean(), 1), 0.45)
    return crushed.point(lambda level: level * gain)


def _blurred_photograph(image: Image.Image, rng: Generator) -> Image.Image:
    return circular(_blur(image.resize(image.size, box=_inner(image)), rng.uniform(0.009, 0.035)))


def _inner(image: Image.Image) -> tuple[float, float, float, float]:
    return image.width * 0.04, image.height * 0.04, image.width * 0.96, image.height * 0.96


def _washed_out(image: Image.Image, rng: Generator) -> Image.Image:
    if rng.random() < 0.25:
        gain = rng.uniform(400, 700) / max(np.asarray(image.convert("L")).mean(), 1)
        return image.point(lambda level: min(level * gain, 255))
    own = np.asarray(image.resize((3, 3)))[1, 1]
    colour = (own + rng.uniform(0, 0.7) * (225 - own.astype(int))) * rng.uniform(0.6, 1.1)
    density = rng.uniform(0.8, 0.96)
    opacity = smooth_field(image.size, 3, rng).point(lambda level: 245 * density + level * 0.07)
    veiled = _veil(_blur(image, rng.uniform(0.002, 0.01)), opacity, tuple(colour.astype(int)))
    light = smooth_field(image.size, 3, rng).point(lambda level: 170 + level / 3)
    return circular(ImageChops.multiply(veiled, light.convert(image.mode)))


def _hidden(image: Image.Image, rng: Generator) -> Image.Image:
    """A shadow, an eyelid or glare over the macula and much else."""
    if rng.random() < 0.5:
        return _without_macula(image, rng)
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    angle, reach = rng.uniform(0, 2 * np.pi), rng.uniform(0, 1.5)
    radius = reach + rng.uniform(0.25, 0.6) + 0.35 * (reach < 0.5)
    depth = radius - np.hypot(x - reach * np.cos(angle), y - reach * np.sin(angle))
    opacity = (255 * (0.7 + depth / rng.uniform(0.08, 0.5)).clip(0, rng.uniform(0.93, 1))).astype(
        np.uint8
    )
    colour = (rng.uniform(0, 25) if rng.random() < 0.6 else rng.uniform(120, 255)) * np.array(
        [1, 0.9, 0.8]
    )
    cover = Image.fromarray(opacity).resize(image.size, Image.Resampling.BILINEAR)
    return circular(_veil(image, cover, tuple(colour.astype(int))))


def _without_macula(image: Image.Image, rng: Generator) -> Image.Image:
    """A small pupil shades the middle, or a haze wipes its detail, while the rim stays sharp."""
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    distance = np.hypot(x - rng.uniform(-0.15, 0.15), y - rng.uniform(-0.1, 0.1))
    depth = (rng.uniform(0.3, 0.6) - distance) / rng.uniform(0.2, 0.45)
    opacity = (255 * (1 + depth).clip(0, rng.uniform(0.92, 1))).astype(np.uint8)
    shaded = rng.random() < 0.6
    gain = rng.uniform(0.1, 0.4) if shaded else rng.uniform(0.6, 1)
    haze = rng.uniform(0, 40) * rng.uniform([0.5, 0.9, 0.7], [1, 1.2, 1.4])
    wiped = np.asarray(_blur(image, rng.uniform(0.015, 0.04))) * gain + haze
    cover = Image.fromarray(opacity).resize(image.size, Image.Resampling.BILINEAR)
    return Image.composite(Image.fromarray(wiped.clip(0, 255).astype(np.uint8)), image, cover)


def _aimed(image: Image.Image, diameter: float, offset: float, rng: Generator) -> Image.Image:
    angle = rng.uniform(0, 2 * np.pi)
    return aimed_at(image, diameter, (offset * np.cos(angle), offset * np.sin(angle)), rng)


def aimed_at(
    image: Image.Image, diameter: float, place: tuple[float, float], rng: Generator
) -> Image.Image:
    """The view of a camera aimed about that far from the centre. Mirrored periphery fills it."""
    y, x = np.meshgrid(
        *(np.linspace(-0.5, 0.5, n) * diameter for n in image.size[::-1]), indexing="ij"
    )
    x, y = x + place[0] + rng.normal(0, 0.02), y + place[1] + rng.normal(0, 0.02)
    radius = np.hypot(x, y) + 1e-6
    folded = np.where(radius < 0.46, radius, 0.24 + np.abs((radius - 0.02) % 0.44 - 0.22))
    rows = ((0.5 + y * folded / radius) * image.height).astype(int)
    columns = ((0.5 + x * folded / radius) * image.width).astype(int)
    return circular(_blur(Image.fromarray(np.asarray(image)[rows, columns]), 0.001))


def _off_centre(image: Image.Image, rng: Generator) -> Image.Image:
    """Up or down: to one side lies the disc, and a view of that is no fault."""
    diameter = rng.uniform(0.55, 0.95)
    offset = rng.choice([-1, 1]) * (diameter / 2 + rng.uniform(0.08, 0.2))
    return aimed_at(image, diameter, (rng.uniform(-0.2, 0.2), offset), rng)


def _weak_signal(image: Image.Image, rng: Generator) -> Image.Image:
    gain = rng.uniform(0, 0.12)
    return add_noise(image.point(lambda level: 40 + level * gain), rng.uniform(10, 20), rng)


def _blurred_scan(image: Image.Image, rng: Generator) -> Image.Image:
    return _blur(image, rng.uniform(0.012, 0.03))


def _blinked(image: Image.Image, rng: Generator) -> Image.Image:
    width = int(image.width * rng.uniform(0.5, 0.9))
    left = int(rng.integers(image.width - width))
    noise = add_noise(Image.new(image.mode, (width, image.height), 20), rng.uniform(0, 12), rng)
    image = image.copy()
    image.paste(noise, (left, 0))
    return image


DEFECTS: dict[Modality, dict[str, Defect]] = {
    "fundus": {
        "dark": Defect(
            "The photograph is too dark. Retake it with more flash or a wider pupil.", _dark
        ),
        "blurred": Defect("The photograph is blurred. Refocus and retake it.", _blurred_photograph),
        "washed_out": Defect(
            "Haze or overexposure washes the retina out. Check the lens and flash, and retake it.",
            _washed_out,
        ),
        "hidden": Defect(
            "Shadow, glare or an eyelid hides much of the retina. Realign and retake it.", _hidden
        ),
        "off_centre": Defect(
            "The macula is out of view. Centre it and retake the photograph.", _off_centre
        ),
    },
    "oct": {
        "weak_signal": Defect(
            "The retina barely rises above the noise. Repeat the scan.", _weak_signal
        ),
        "blurred": Defect(
            "The retina's layers are blurred. Refocus and repeat the scan.", _blurred_scan
        ),
        "hidden": Defect(
            "A blink or a shadow hides much of the retina. Repeat the scan.", _blinked
        ),
    },
}
