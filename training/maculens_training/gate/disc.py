"""Model-labelled places of the optic disc, from which the gate learns where a camera was aimed."""

import math

import cv2
import numpy as np

from maculens.imaging.source import Pixels

SIDE = 128


def locate(pixels: Pixels) -> tuple[float, float] | None:
    """Its x and y from the centre, in widths of the field, if one spot is plainly the disc.

    The disc is bright and has vessels in it. A reflection of the flash has none.
    """
    green = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA)[..., 1].astype(
        np.float32
    )
    y, x = np.mgrid[-0.5 : 0.5 : SIDE * 1j, -0.5 : 0.5 : SIDE * 1j]
    inside = (np.hypot(x, y) < 0.47).astype(np.float32)

    def around(values: np.ndarray, reach: float) -> np.ndarray:
        total, weight = (cv2.GaussianBlur(v, (0, 0), reach) for v in (values * inside, inside))
        return np.asarray(total / (weight + 1e-3))

    brightness = (around(green, 4) - around(green, 16)).clip(min=0)
    vessels = around(cv2.morphologyEx(green, cv2.MORPH_BLACKHAT, np.ones((1, 7), np.uint8)), 5)
    score = brightness * vessels * inside
    peak = np.unravel_index(score.argmax(), score.shape)
    elsewhere = score[np.hypot(x - x[peak], y - y[peak]) > 0.2].max()
    return (float(x[peak]), float(y[peak])) if score[peak] > 2.5 * elsewhere else None


def is_central(place: tuple[float, float]) -> float:
    """Midway between the macula and the disc, a field shows both, and is neither."""
    offset = math.hypot(*place)
    return 1 if offset < 0.08 else 0 if offset > 0.14 else math.nan
