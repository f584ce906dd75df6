"""Colour on a B-scan, back to grey: a scanner's rainbow scale, and lines drawn over a grey scan."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from maculens.imaging.source import Pixels

# Each is evenly spaced from no signal to the most. Topcon and Zeiss use the first.
_SCALES = (
    (
        *((0, 0, 0), (3, 18, 80), (4, 45, 130), (1, 111, 150), (2, 178, 89), (20, 208, 10)),
        *((63, 224, 3), (140, 232, 7), (195, 245, 6), (240, 200, 3), (243, 85, 2), (245, 28, 2)),
        *((250, 70, 70), (255, 255, 255)),
    ),
    ((0, 0, 0), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0), (255,) * 3),
    ((0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0), (255, 255, 255)),
    (
        *((0, 0, 128), (0, 0, 255), (0, 128, 255), (0, 255, 255), (128, 255, 128)),
        *((255, 255, 0), (255, 128, 0), (255, 0, 0), (128, 0, 0)),
    ),
)
NEAR = 32  # the mean distance from a scale's colours within which a picture may be drawn in it


@cache
def _lookup(index: int) -> tuple[Pixels, NDArray[np.float32]]:
    """For each colour of 5 bits a channel: the nearest level of a scale, and how far off it is."""
    anchors = np.array(_SCALES[index], np.float32)
    places = np.linspace(0, len(anchors) - 1, 256)
    scale = np.column_stack([np.interp(places, range(len(anchors)), each) for each in anchors.T])
    colours = np.indices((32,) * 3, np.float32).reshape(3, -1).T * 8 + 3.5
    closeness = (colours @ scale.T.astype(np.float32)) - (scale**2).sum(1).astype(np.float32) / 2
    levels = closeness.argmax(1)
    return levels.astype(np.uint8), np.linalg.norm(colours - scale[levels], axis=1).astype(
        np.float32
    )


def _cells(pixels: Pixels) -> NDArray[np.uint16]:
    coarse = (pixels >> 3).astype(np.uint16)
    return np.asarray(coarse[..., 0] << 10 | coarse[..., 1] << 5 | coarse[..., 2], np.uint16)


def rainbow_scale(sample: Pixels) -> int | None:
    """Which scale a few of a picture's pixels are drawn in, if any."""
    red, green, blue = sample.reshape(-1, 3).T.astype(np.int16)
    blues, greens = (blue > red + 20) & (blue >= green), (green > red + 30) & (green > blue + 30)
    if blues.mean() < 0.03 or greens.mean() < 0.005 or (red > green + 20).mean() > 0.25:
        return None
    # Of two scales that fit, the one whose colours it really uses is nearer.
    distances = [_lookup(index)[1][_cells(sample)].mean() for index in range(len(_SCALES))]
    return int(np.argmin(distances)) if min(distances) < NEAR else None


def from_rainbow(pixels: Pixels, scale: int) -> Pixels:
    return _lookup(scale)[0][_cells(pixels)]


def without_drawing(pixels: Pixels) -> Pixels:
    """Grey, with calipers and segmentation lines painted over from the tissue around them."""
    red, green, blue = cv2.split(pixels)
    if not (cv2.norm(red, green, cv2.NORM_INF) or cv2.norm(red, blue, cv2.NORM_INF)):
        return np.asarray(red)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    chroma = cv2.subtract(cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue))
    drawn = cv2.threshold(chroma, 40, 1, cv2.THRESH_BINARY)[1]
    if not cv2.hasNonZero(drawn):
        return np.asarray(grey)
    # What is wider than a line, such as a colour locator, is a picture in its own right.
    drawn = cv2.morphologyEx(drawn, cv2.MORPH_TOPHAT, np.ones((9, 9), np.uint8))
    kept = 1 - cv2.dilate(drawn, np.ones((3, 3), np.uint8))
    total, count = (
        cv2.boxFilter(v, cv2.CV_32F, (15, 5), normalize=False) for v in (grey * kept, kept)
    )
    wider = (cv2.boxFilter(v, cv2.CV_32F, (15, 15)) for v in (grey * kept, kept))
    around = (total + next(wider)) / (count + next(wider) + 1e-6)
    return np.where(kept, grey, around.astype(np.uint8))
