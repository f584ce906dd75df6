"""Arrays of samples: to 8 bits from any depth, and to smaller sizes."""

import math
from bisect import bisect
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from maculens.imaging.source import Picture, Pixels

ENOUGH = 640  # a short side that leaves every model its full input

# Callers have a thread for each core already.
cv2.setNumThreads(1)


def eight_bit(values: NDArray[Any]) -> Pixels:
    """For files that don't say what white is. `Image.convert` would clip them at 255."""
    if values.dtype == np.uint8:
        return values
    values = _without_marks(values)
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and low >= -0.05 * high:
        white = next((top for top in (1, 255) if top / 4 < high <= 1.1 * top), high)
        dark_colour = values.ndim == 3 and high <= 1
        return between(values, 0, 1 if dark_colour else white)
    if values.dtype.kind == "f" or low < 0 or (low > high / 2 and values.ndim == 2):
        return between(values, low, high)
    if values.itemsize == 2 and not all((values[::8] % step).any() for step in (256, 257)):
        return shifted(values, 16)  # an 8-bit picture made wide, however dark it is
    # Files often hold 12 bits in 16: take the least even depth that fits.
    depth = int(high).bit_length()
    return shifted(values, depth + depth % 2)


def shifted(values: NDArray[Any], depth: int) -> Pixels:
    return np.asarray(values >> max(depth - 8, 0), np.uint8)


def _without_marks(values: NDArray[Any]) -> NDArray[Any]:
    """Exports mark "not measured" with a value far outside the rest. It becomes the darkest."""
    sample = values[:: max(len(values) // 128, 1), :: max(values.shape[1] // 128, 1)].ravel()
    sample = sample[np.isfinite(sample)].astype(np.float64)
    inner = sample[(sample > sample.min(initial=np.inf)) & (sample < sample.max(initial=-np.inf))]
    if inner.size < 16:
        return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))
    low, high = inner.min(), inner.max()
    usual = (values >= low - 3 * (high - low)) & (values <= high + 3 * (high - low))
    return values if usual.all() else np.where(usual, values, values.dtype.type(low))


def between(values: NDArray[Any], low: float, high: float) -> Pixels:
    """Black at `low` and below, white at `high` and above."""
    scaled = (values - np.float32(low)) * np.float32(255 / max(high - low, 1e-9))
    levels: Pixels = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    return levels


def percentiles(levels: Pixels, *shares: float) -> NDArray[np.float64]:
    """As `np.percentile`, from a histogram, which is several times faster."""
    counts = cv2.calcHist([levels.reshape(len(levels), -1)], [0], None, [256], [0, 256])
    below, found = counts.cumsum(dtype=np.float64).data, []
    for share in shares:
        place = share / 100 * (float(below[-1]) - 1)
        low, high = bisect(below, math.floor(place)), bisect(below, math.ceil(place))
        found.append(low + (high - low) * (place % 1))
    return np.array(found)


def runs(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Where each stretch of true flags starts and ends."""
    framed = np.zeros(len(flags) + 2, bool)
    framed[1:-1] = flags
    edges = (framed[1:] != framed[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def halved(pixels: Pixels) -> Pixels:
    rows, columns = (side // 2 for side in pixels.shape[:2])
    even = pixels[: 2 * rows, : 2 * columns]
    return np.asarray(cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA))


def resized(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Halve, blur and interpolate: as smooth as Pillow's bilinear, in a quarter of its time."""
    part: Any = pixels
    while part.shape[1] >= 2 * size[0] and part.shape[0] >= 2 * size[1]:
        part = halved(part)
    # A triangle filter's variance is scale^2 / 6, of which the interpolation brings 1 / 6.
    x, y = (
        math.sqrt(max((old / new) ** 2 - 1, 0.01) / 6)
        for old, new in zip(part.shape[1::-1], size, strict=True)
    )
    if max(x, y) > 0.3:
        reach = (2 * math.ceil(1.4 * x) + 1, 2 * math.ceil(1.4 * y) + 1)
        part = cv2.GaussianBlur(part, reach, x, sigmaY=y)
    return np.asarray(cv2.resize(part, size, interpolation=cv2.INTER_LINEAR))


def sketch(pixels: Pixels, side: int) -> Pixels:
    """A quick copy whose long side is at most `side`."""
    scale = min(side / max(pixels.shape[:2]), 1)
    width, height = (max(round(length * scale), 1) for length in pixels.shape[1::-1])
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR))


def picture_of(pixels: Pixels, short_side: int = ENOUGH) -> Picture:
    """Reduced at once if it is large, since every later step passes over its pixels."""
    small = pixels
    while min(small.shape[:2]) >= 2 * short_side:
        small = halved(small)
    enlarge = None if small is pixels else lambda side: picture_of(pixels, side)
    return Picture(np.ascontiguousarray(small), pixels.shape[1], len(pixels), enlarge)


def opaque(samples: NDArray[Any]) -> Pixels:
    """Grey or RGB in 8 bits, with whatever is transparent made black."""
    if samples.ndim == 2 or samples.shape[2] == 3:
        return eight_bit(samples)
    colours = eight_bit(samples[..., :3] if samples.shape[2] > 3 else samples[..., 0])
    if samples.shape[2] == 1 or (alpha := samples[..., -1]).min() == np.iinfo(alpha.dtype).max:
        return colours
    cover = [eight_bit(alpha)] * np.atleast_3d(colours).shape[2]
    return np.asarray(cv2.multiply(np.ascontiguousarray(colours), cv2.merge(cover), scale=1 / 255))
