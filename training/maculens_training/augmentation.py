"""Random changes that imitate other cameras, scanners and exports, and keep the labels true."""

import io
import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter

from maculens.imaging.preparation import Pixels
from maculens_training.recipe import Augmentation
from maculens_training.separation import Masks


def augment(
    pixels: Pixels, masks: Masks, settings: Augmentation, rng: Generator
) -> tuple[Pixels, Masks]:
    """Change an image, and move its masks with it."""
    chosen = {name for name, chance in settings.effects.items() if rng.random() < chance}
    image = to_image(pixels)
    if "symbol" in chosen:
        image = _replace_symbol(image, rng)
    matrix = _random_affine(image.size, settings, rng)
    layers = [image, *(Image.fromarray(mask * np.uint8(255)) for mask in masks.values())]
    layers = [
        layer.transform(layer.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        for layer in layers
    ]
    image, *moved = _bend(layers, rng) if "bend" in chosen else layers
    for name, effect in _EFFECTS.items():
        if name in chosen:
            image = effect(image, rng)
    return to_pixels(image), {n: np.asarray(m) > 96 for n, m in zip(masks, moved, strict=True)}


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def to_pixels(image: Image.Image) -> Pixels:
    return np.atleast_3d(np.array(image))


def smooth_field(size: tuple[int, int], cells: int, rng: Generator) -> Image.Image:
    """Random grey levels that vary slowly across the picture."""
    coarse = rng.integers(0, 256, (cells, cells), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def add_noise(image: Image.Image, strength: float, rng: Generator) -> Image.Image:
    values = np.asarray(image, np.float32)
    values = values + strength * rng.standard_normal(values.shape, np.float32)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def circular(image: Image.Image, inset: float = 0, cut: float = 0) -> Image.Image:
    """Black out all but a camera's aperture, which may overshoot the top and bottom by `cut`."""
    width, height = image.size
    opening = Image.new(image.mode, image.size)
    bounds = (inset, inset - cut, width - inset, height - inset + cut)
    ImageDraw.Draw(opening).ellipse(bounds, "white")
    return ImageChops.multiply(image, opening)


def _random_affine(size: tuple[int, int], settings: Augmentation, rng: Generator) -> list[float]:
    angle = math.radians(rng.uniform(-settings.rotation, settings.rotation))
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    flips = [rng.choice([-1, 1]), rng.choice([-1, 1]) if settings.vertical_flip else 1]
    zoom = rng.uniform(-settings.zoom, settings.zoom)
    scales = np.exp([zoom, zoom + rng.uniform(-settings.stretch, settings.stretch)])
    linear = turn * flips * scales
    centre = np.array(size) / 2
    offset = centre - linear @ centre + rng.uniform(-settings.shift, settings.shift, 2) * size
    return [*linear[0], offset[0], *linear[1], offset[1]]


def _bend(layers: list[Image.Image], rng: Generator) -> list[Image.Image]:
    """Curve a B-scan, as a longer or shorter eye does."""
    width, height = layers[0].size
    edges = np.linspace(0, width, 17).astype(int)
    drops = rng.uniform(-0.15, 0.15) * height * (np.linspace(-1, 1, 17) ** 2 - 0.4)
    mesh = [
        ((x0, 0, x1, height), (x0, y0, x0, height + y0, x1, height + y1, x1, y1))
        for x0, x1, y0, y1 in zip(edges, edges[1:], drops, drops[1:], strict=False)
    ]
    return [
        layer.transform(layer.size, Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
        for layer in layers
    ]


def _replace_symbol(image: Image.Image, rng: Generator) -> Image.Image:
    """Swap the scan-direction symbol, which gives away the protocol, for a random one or none."""
    width, height = image.size
    corner = (0, int(height * 0.72), int(width * 0.19), height)
    opened = image.crop(corner).filter(ImageFilter.MinFilter(3)).filter(ImageFilter.MaxFilter(3))
    image = image.copy()
    image.paste(opened, corner)
    if rng.random() < 0.6:
        x, y, radius = width * 0.095, height * 0.86, height * 0.065
        angle = rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)])
        dx, dy = 1.3 * radius * math.cos(angle), 1.3 * radius * math.sin(angle)
        ink = (int(rng.integers(70, 200)),) * len(image.mode)
        draw = ImageDraw.Draw(image)
        draw.rectangle((x - radius, y - radius, x + radius, y + radius), outline=ink)
        draw.line((x - dx, y - dy, x + dx, y + dy), ink)
    return image


def _tone(image: Image.Image, rng: Generator) -> Image.Image:
    channels = len(image.mode)
    gamma = np.exp(rng.uniform(-0.35, 0.35) + rng.uniform(-0.12, 0.12, (channels, 1)))
    gain = np.exp(rng.uniform(-0.3, 0.15) + rng.uniform(-0.15, 0.15, (channels, 1)))
    levels = 255 * gain * np.linspace(0, 1, 256) ** gamma
    return image.point(levels.clip(0, 255).round().astype(int).ravel().tolist())


def _colour(image: Image.Image, rng: Generator) -> Image.Image:
    return ImageEnhance.Color(image).enhance(rng.uniform(0.6, 1.35))


def _shading(image: Image.Image, rng: Generator) -> Image.Image:
    depth = rng.uniform(0.1, 0.5)
    shade = smooth_field(image.size, 4, rng).point(lambda level: 255 - depth * level)
    return ImageChops.multiply(image, shade.convert(image.mode))


def _aperture(image: Image.Image, rng: Generator) -> Image.Image:
    """A narrower field of view, cut at the top and bottom as many sensors cut it."""
    return circular(image, rng.uniform(0, 0.04) * image.width, rng.uniform(0, 0.1) * image.height)


def _resolution(image: Image.Image, rng: Generator) -> Image.Image:
    """Another sensor size, sharpening and JPEG quality."""
    scale = rng.uniform(0.6, 1.1)
    small = image.resize((int(image.width * scale), int(image.height * scale)))
    saved = io.BytesIO()
    sharpened = ImageEnhance.Sharpness(small).enhance(rng.uniform(0.7, 2.5))
    sharpened.save(saved, "JPEG", quality=int(rng.integers(60, 96)))
    return Image.open(saved).resize(image.size)


def _noise(image: Image.Image, rng: Generator) -> Image.Image:
    # Speckle is strong in a B-scan, and sensor noise weak in a photograph.
    return add_noise(image, rng.uniform(0, 16 if image.mode == "L" else 3), rng)


_EFFECTS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "colour": _colour,
    "shading": _shading,
    "tone": _tone,
    "noise": _noise,
    "aperture": _aperture,
    "resolution": _resolution,
}
