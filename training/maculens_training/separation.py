"""Crops and composites that separate lesions which otherwise always come together.

The training split's masks decide what each one holds. It is still labelled as a whole.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from maculens.imaging.preparation import Pixels

Masks = dict[str, NDArray[np.bool_]]
VISIBLE = 8  # pixels of a mask; with fewer, but some, the label is unknown


def choose_crop(
    pixels: Pixels, masks: Masks, size: int, rng: Generator
) -> tuple[int, int, dict[str, float]]:
    """The top and left of a crop at a lesion, on tissue or anywhere, and its lesions' labels."""
    lesion = list(masks.values())[rng.integers(len(masks))][::2, ::2]
    red = pixels[::2, ::2, 0]
    places = (lesion if lesion.any() else red >= 0, red >= red.mean(), red >= 0)
    spots = np.flatnonzero(places[rng.choice(3, p=(0.55, 0.25, 0.2))])
    spot = 2 * np.array(np.unravel_index(rng.choice(spots), red.shape))
    corner = spot - (rng.uniform(-0.3, 1.3, 2) * size).astype(int)
    top, left = corner.clip(0, np.array(pixels.shape[:2]) - size)
    areas = {name: mask[top : top + size, left : left + size].sum() for name, mask in masks.items()}
    return (
        top,
        left,
        {n: 1 if area >= VISIBLE else np.nan if area else 0 for n, area in areas.items()},
    )


def transplant(
    healthy: Pixels, donor: Pixels, masks: Masks, rng: Generator
) -> tuple[Pixels, list[str]]:
    """Copy a few patches of lesion onto a healthy photograph, and name the lesions copied.

    What is copied is the ratio of the lesion to its surroundings, so it takes the new eye's light.
    """
    result = healthy.astype(np.float32)
    everything = np.any(list(masks.values()), axis=0)
    size = min(healthy.shape[:2]) // 8
    names = [name for name, mask in masks.items() if mask.any() and rng.random() < 0.7]
    copied = set()
    for name in rng.choice(names, rng.integers(2, 7)) if names else ():
        spot = np.unravel_index(rng.choice(np.flatnonzero(masks[name])), everything.shape)
        top, left = (np.array(spot) - size // 2).clip(0, np.array(everything.shape) - size)
        source = np.s_[top : top + size, left : left + size]
        patch, clear = donor[source] + np.float32(8), ~everything[source][..., None] * np.float32(1)
        weight = gaussian_filter(clear, (5, 5, 0))
        if weight.min() < 0.05 or patch[..., 0].min() < 28:  # all lesion, or the aperture's edge
            continue
        ratio = patch * weight / gaussian_filter(patch * clear, (5, 5, 0))
        inner = np.pad(masks[name][source][4:-4, 4:-4], 4).astype(np.float32)
        opacity = (2 * gaussian_filter(inner, 1.2)).clip(0, 1)[..., None] * rng.uniform(0.7, 1.1)
        top, left = (rng.uniform(0.17, 0.83, 2) * everything.shape - size / 2).astype(int)
        result[top : top + size, left : left + size] *= 1 + (ratio - 1) * opacity
        if inner.sum() >= VISIBLE:
            copied.add(str(name))
    return result.clip(0, 255).astype(np.uint8) if copied else healthy, sorted(copied)
