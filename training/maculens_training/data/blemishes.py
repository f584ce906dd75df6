"""Gross lesions drawn on healthy photographs: large bleeds, scars, and fields of spots.

The labels hold few of these, and a network that has learned to look for small lesions passes over
a large one as if it were a shadow or a reflection.
"""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from maculens.imaging.source import Pixels

# The least and the most by which each multiplies red, green and blue.
BLOOD = ((0.55, 0.4, 0.5), (0.85, 0.8, 0.9))
PIGMENT = ((0.5, 0.5, 0.55), (0.7, 0.7, 0.8))
SCAR = ((1.06, 1.2, 1.05), (1.3, 1.55, 1.55))


def with_blemish(pixels: Pixels, rng: Generator) -> Pixels:
    image, size = pixels.astype(np.float32), pixels.shape[1::-1]
    spotted = rng.random() < 0.25
    shape = _spots(size, rng) if spotted else _patch(size, rng)
    kind = SCAR if spotted else (BLOOD, BLOOD, PIGMENT, SCAR, SCAR)[rng.integers(5)]
    layers, softest = [(shape, kind)], 0.006 if spotted else 0.018
    if kind is SCAR and rng.random() < 0.6:  # pigment gathers in a scar
        layers.append((shape * (_noise(size, 48, rng) > 0.6), PIGMENT))
    for mask, bounds in layers:
        cover = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.002, softest) * size[0])
        cover *= 1 + 0.15 * _noise(size, 32, rng)
        image *= 1 + cover[..., None] * (rng.uniform(*bounds).astype(np.float32) - 1)
    return image.clip(0, 255).astype(np.uint8)


def _patch(size: tuple[int, ...], rng: Generator) -> Any:
    """A ragged oval near the middle, at least as large as a disc."""
    mask = np.zeros(size[::-1], np.float32)
    centre = (rng.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
    radii = (rng.uniform(0.06, 0.17, 2) * size).astype(int).tolist()
    cv2.ellipse(mask, centre, radii, rng.uniform(0, 180), 0, 360, (1,), cv2.FILLED)
    soft = cv2.blur(mask, (size[0] // 8 + 1,) * 2)
    ragged = soft * (1 + 0.35 * _noise(size, 14, rng) + 0.15 * _noise(size, 40, rng))
    return (ragged > 0.45).astype(np.float32)


def _spots(size: tuple[int, ...], rng: Generator) -> Any:
    """As a laser leaves them."""
    mask, radius = np.zeros(size[::-1], np.float32), rng.uniform(0.007, 0.022) * size[0]
    places = rng.normal(rng.uniform(0.2, 0.8, 2), rng.uniform(0.08, 0.2), (rng.integers(25, 90), 2))
    for centre in (places * size).astype(int).tolist():
        cv2.circle(mask, centre, round(radius * rng.uniform(0.6, 1.3)), (1,), cv2.FILLED)
    return mask


def _noise(size: tuple[int, ...], cells: int, rng: Generator) -> Any:
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)
