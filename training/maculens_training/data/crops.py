"""Crops and composites that separate lesions which otherwise always come together.

The training split's masks decide what each one holds. It is still labelled as a whole.
"""

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional as F

from maculens.imaging.source import Pixels

Masks = dict[str, NDArray[np.bool_]]
VISIBLE = 4  # pixels of a mask; with fewer, but some, the label is unknown


def cut_crops(
    images: Tensor, masks: Tensor, known: Tensor, size: int, each: int
) -> tuple[Tensor, Tensor]:
    """Crops at a lesion, on tissue or anywhere, and whether each lesion falls inside.

    `masks` is images by lesions by pixels, and `known` says which of them can be believed.
    """
    (height, width), device = images.shape[2:], images.device
    lesions = F.max_pool2d(masks.float(), 4).flatten(2)
    detail = F.avg_pool2d(images[:, :1] - images[:, :1].mean((2, 3), keepdim=True), 4).flatten(1)
    chances = (
        0.55 * F.normalize(F.normalize(lesions, 1, 2).sum(1), 1)
        + 0.25 * F.normalize(detail.clamp(min=0), 1)
        + 0.2 / detail.shape[1]
    )
    spots = torch.multinomial(chances, each, replacement=True).flatten()
    corners = (
        (4 * centre - size * (1.6 * torch.rand(len(spots), device=device) - 0.3))
        .long()
        .clamp(0, side - size)
        for centre, side in ((spots // (width // 4), height), (spots % (width // 4), width))
    )
    rows, columns = (corner[:, None] + torch.arange(size, device=device) for corner in corners)
    source = torch.arange(len(spots), device=device) // each
    window = (source[:, None, None], slice(None), rows[:, :, None], columns[:, None])
    areas = masks[window].sum((1, 2))
    unknown = ~known[source] | ((areas > 0) & (areas < VISIBLE))
    return images[window].permute(0, 3, 1, 2), (areas > 0).float().masked_fill(unknown, torch.nan)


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
        if inner.sum() >= 2 * VISIBLE:
            copied.add(str(name))
    return result.clip(0, 255).astype(np.uint8) if copied else healthy, sorted(copied)
