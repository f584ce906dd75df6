"""What the gate's spoiled and foreign pictures are drawn with."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw


def smooth_field(size: tuple[int, int], cells: int, rng: Generator) -> Image.Image:
    """Random grey levels that vary slowly across the picture."""
    coarse = rng.integers(0, 256, (cells, cells), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def add_noise(image: Image.Image, strength: float, rng: Generator) -> Image.Image:
    values = np.asarray(image, np.float32)
    values = values + strength * rng.standard_normal(values.shape, np.float32)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def circular(image: Image.Image) -> Image.Image:
    """Black out all but a camera's aperture."""
    opening = Image.new(image.mode, image.size)
    ImageDraw.Draw(opening).ellipse((0, 0, *image.size), "white")
    return ImageChops.multiply(image, opening)
