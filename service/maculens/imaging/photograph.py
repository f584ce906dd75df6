"""A fundus photograph as its camera meant it: one whole field, on black.

A model's crop takes the largest lit area and stretches it. Whatever lay outside it, or was black
inside it, would go unread with nobody the wiser, so both are looked for here first.
"""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from maculens.imaging.header import Modality
from maculens.imaging.preparation import Prepared, lit_level
from maculens.imaging.samples import percentiles, sketch
from maculens.imaging.source import Picture, Pixels, Refusal

SEVERAL = Refusal(
    "several_photographs",
    "unsupported",
    "The file holds more than one picture, and only one would be read. "
    "Send each in a file of its own.",
)
PART_MISSING = Refusal(
    "hidden",
    "ungradable",
    "Much of the field is black or cut off, and disease could hide there. "
    "Realign and retake it, or send the whole photograph.",
    only_of_a_retina=True,
)
SHADOW = Refusal(
    "hidden",
    "ungradable",
    "A shadow lies over the middle of the field, and disease could hide there. "
    "Let the pupil widen, realign and retake it.",
    unless_referred=True,
)
# A shadow's red, over a patch too wide to be the fovea: a share of the field's, or a level.
DEEPEST, DIMMEST = 0.42, 25
BLACK = 8  # a surround up to this level needs no change
SKETCH = 128  # the long side at which shapes are judged


def tidy_photograph(picture: Picture) -> Picture:
    if _surround(small := sketch(picture.pixels, SKETCH)):
        picture = _on_black(picture)
        small = sketch(picture.pixels, SKETCH)
    refusal = picture.refusal or _outline_fault(small)
    return replace(picture, refusal=refusal) if refusal else picture


def fault_in(prepared: Prepared, modality: Modality) -> Refusal | None:
    """What was plain before, or a shadow: a model that evens out the light cannot see that."""
    if prepared.refusal or modality != "fundus" or prepared.pixels.shape[2] == 1:
        return prepared.refusal
    red = np.asarray(cv2.resize(prepared.pixels, (64, 64))[..., 0], np.uint8)
    usual = percentiles(red[10:54, 10:54], 50)[0]
    darkest = cv2.blur(red, (13, 13))[24:40, 22:42].min()
    return SHADOW if darkest < max(DEEPEST * usual, DIMMEST) else None


def _on_black(picture: Picture) -> Picture:
    """Blacken a white or grey surround, and what frames it, as the mount of a slide does."""
    pixels = picture.pixels.copy()
    for _ in range(3):
        if not (found := _surround(pixels)):
            break
        _blacken(*found)
    larger = picture.enlarge
    enlarge = larger and (lambda side: _on_black(larger(side)))
    return replace(picture, pixels=pixels, enlarge=enlarge)


def _surround(pixels: Pixels) -> tuple[Pixels, Any, float] | None:
    """The part inside any black margin, and the colour and spread of its corners, if plain."""
    lit = cv2.bitwise_not(cv2.inRange(pixels, (0, 0, 0), (BLACK,) * 3))
    left, top, width, height = cv2.boundingRect(_opened(lit, max(lit.shape) // 48))
    if min(width, height) < 24:
        return None
    part = pixels[top : top + height, left : left + width]
    reach = max(min(width, height) // 32, 2)
    ends = (slice(1, 1 + reach), slice(-1 - reach, -1))
    corners = np.concatenate([part[y, x].reshape(-1, 3) for y in ends for x in ends])
    if np.count_nonzero(corners.max(1) <= BLACK) > 0.4 * len(corners):
        return None
    colour = np.median(corners, axis=0)
    spread = float(np.quantile(np.abs(corners - colour).max(1), 0.7))  # one may hold a label
    retina = colour[0] > 1.25 * colour[2] + 6  # the picture fills its frame
    return None if retina or spread > 8 + colour.max() / 10 else (part, colour, spread)


def _blacken(part: Pixels, colour: Any, spread: float) -> None:
    reach = 2 + colour.max() / 24 + 2 * spread
    smooth = cv2.blur(part, (3, 3)) if spread > 2 else part
    alike = cv2.inRange(smooth, colour - reach, colour + reach)
    # Where the surround is bright, so are the pixels that it shares with the field's edge.
    fringe = 1 + 2 * (1 + max(part.shape) // 700) if colour.max() > 64 else 1
    alike = cv2.dilate(alike, np.ones((fringe, fringe), np.uint8))
    rest = _opened(cv2.bitwise_not(alike), max(part.shape) // 100)
    outlines = cv2.findContours(rest, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    fields = [each for each in outlines if cv2.contourArea(each) > 0.005 * rest.size]
    if fields:
        inside = cv2.drawContours(np.zeros_like(rest), fields, -1, (1,), cv2.FILLED)
        part[inside == 0] = 0


def _opened(mask: Any, size: int) -> Any:
    """Without what is thinner than `size`: text, lines and noise."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((size | 1, size | 1), np.uint8))


def _outline_fault(small: Pixels) -> Refusal | None:
    level = lit_level(small[..., 0])
    lit = _opened(cv2.inRange(small, (level + 1, 0, 0), (255,) * 3), 3)  # as the crop sees it
    count, parts, sizes, _ = cv2.connectedComponentsWithStats(lit, connectivity=4)
    if count == 1:
        return None  # all black, which the gate names
    largest = 1 + sizes[1:, cv2.CC_STAT_AREA].argmax()
    left, top, width, height, area = sizes[largest]
    box = np.s_[top : top + height, left : left + width]
    field = parts[box] == largest
    beside = _opened(cv2.bitwise_not(cv2.inRange(small, (0, 0, 0), (2 * level,) * 3)), 3)
    beside[box] = 0
    if np.count_nonzero(beside) > 0.04 * area or _has_waist(field):
        return SEVERAL if small[box][field].mean() > 1.5 * level else PART_MISSING
    # Every camera's field, round, oval or cut at two sides, looks the same upside down.
    symmetry = np.count_nonzero(field & field[::-1, ::-1]) / area
    middle = field[height * 3 // 10 : height * 7 // 10 + 1, width * 3 // 10 : width * 7 // 10 + 1]
    offset = np.abs((2 * sizes[largest, :2] + (width, height)) / lit.shape[::-1] - 1).max()
    square = area > 0.9 * field.size  # no rim shows that this is all of it
    whole = (
        symmetry > (0.95 if offset > 0.25 else 0.9)
        and area > 0.62 * field.size
        and middle.mean() > 0.8
        and min(width, height) > 0.56 * max(width, height)
        and not (square and (offset > 0.25 or field.size < 0.55 * lit.size))
    )
    return None if whole else PART_MISSING


def _has_waist(field: Any) -> bool:
    """Two fields that touch are narrower where they meet, from both sides."""
    for view in (field, field.T):
        depths = np.array([view.argmax(0), view[::-1].argmax(0)])
        before = np.minimum.accumulate(depths, axis=1)
        after = np.minimum.accumulate(depths[:, ::-1], axis=1)[:, ::-1]
        notches = (depths - np.maximum(before, after)).min(0)
        if notches.max() > 0.05 * len(view):
            return True
    return False
