"""Samples of any depth to 8 bits. `Image.convert` would clip them at 255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def eight_bit(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "ui" and values.min() >= 0:
        # Files often hold 12 bits in 16 and don't say so: take the least even depth that fits.
        depth = int(values.max()).bit_length()
        return np.asarray(values >> max(depth + depth % 2 - 8, 0), np.uint8)
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    if low == 0 and high <= 255:  # the two conventional ranges
        high = 1 if high <= 1 else 255
    return between(values, low, high)


def between(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    """Black at `low` and below, white at `high` and above."""
    scaled = (values - np.float32(low)) * np.float32(255 / max(high - low, 1e-9))
    levels: NDArray[np.uint8] = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    return levels
