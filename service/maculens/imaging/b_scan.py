"""A B-scan as clinics export it, to the plain grey one that a model reads.

An export may hold a locator, margins and text beside the scan, show it black on white, or draw
on it. The picture is cut along its gutters and seams, and each panel is judged by its texture.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import cv2
import numpy as np

from maculens.imaging.samples import percentiles, runs
from maculens.imaging.source import Box, Picture, Pixels, Refusal

SEVERAL = Refusal(
    "several_scans",
    "unsupported",
    "The picture holds more than one B-scan, and only one would be read. "
    "Send each in a file of its own, or export the volume.",
)
LINEAR = Refusal(
    "linear",
    "unsupported",
    "The scan holds raw, linear intensities, in which only the brightest layer shows. "
    "Export it as the scanner displays it.",
)
SKETCH = 256  # the long side, at most twice over, at which the layout is judged
LINEAR_SHARE = 0.3  # of the brightest layer: as displayed, the rest of the retina is brighter
DEPTH = 4  # cuts within cuts


def tidy_b_scan(picture: Picture) -> tuple[Picture, bool]:
    """For grey pixels. Also says whether a scan was found beside something else."""
    step = max(max(picture.pixels.shape) // SKETCH, 1)
    small = _averaged(picture.pixels, step)
    whole = (0, 0, small.shape[1], len(small))
    panels = [*_panels(small, whole, DEPTH)]
    kinds = [_kind(_part(small, box), small.shape) for box in panels] if len(panels) > 1 else []
    scans = [box for box, kind in zip(panels, kinds, strict=False) if kind == "scan"]
    # Only what is plainly no scan is cut away.
    kept = [box for box, kind in zip(panels, kinds, strict=False) if kind != "furniture"]
    kept = [box for box in kept if box[2] - box[0] > 0.1 * small.shape[1]] if scans else panels
    box = _with_background(small, _around(kept), panels) if kept else whole
    found, body = bool(scans) and len(kept) < len(panels), _part(small, box)
    if found:
        picture = _cut(picture, box, step)
    if _is_negative(body):
        picture, body = _negated(picture), ~body
    body = _without_white(body)
    if _is_linear(body):
        return replace(picture, refusal=LINEAR), found
    if (scans and _are_several(small, kept)) or _has_two_bands(body):
        return replace(picture, refusal=SEVERAL), True
    return picture, found


def _around(boxes: list[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _without_white(grey: Pixels) -> Pixels:
    """Alignment leaves white wedges at a scan's edges, and a page has white margins."""
    white = cv2.threshold(grey, 244, 1, cv2.THRESH_BINARY)[1]
    if not cv2.hasNonZero(white):
        return grey
    return np.where(
        cv2.dilate(white, np.ones((3, 3), np.uint8)), np.uint8(percentiles(grey, 15)[0]), grey
    )


def _averaged(grey: Pixels, step: int) -> Pixels:
    rows, columns = (max(side // step, 1) for side in grey.shape)
    even = grey[: rows * step, : columns * step]
    return np.asarray(cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA))


def _part(pixels: Pixels, box: Box) -> Pixels:
    return pixels[box[1] : box[3], box[0] : box[2]]


def _panels(small: Pixels, box: Box, depth: int) -> Iterator[Box]:
    part = _part(small, box)
    if min(part.shape) < 6:
        return
    for axis in (0, 1) if depth else ():
        view = part if axis == 0 else np.ascontiguousarray(part.T)
        if (spans := _spans(view, seams=axis == 0)) != [(0, view.shape[1])]:
            for start, end in spans:
                edges = list(box)
                edges[axis], edges[axis + 2] = box[axis] + start, box[axis] + end
                left, top, right, bottom = edges
                yield from _panels(small, (left, top, right, bottom), depth - (len(spans) > 1))
            return
    yield box


def _spans(view: Pixels, *, seams: bool) -> list[tuple[int, int]]:
    """The runs of columns that lie between plain ones, and between seams."""
    content = view.max(0) - view.min(0) > 7
    if seams:  # never across the picture, where a flat retina's surface would pass for one
        # A seam is a step along most of its length, with none three columns to either side.
        steps = cv2.threshold(cv2.absdiff(view[:, 2:], view[:, :-2]), 24, 1, cv2.THRESH_BINARY)[1]
        share = cv2.reduce(steps, 0, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel()
        padded = np.pad(share, 3)
        content[1:-1] &= (share < 0.6) | (np.maximum(padded[:-6], padded[6:]) > 0.4 * share)
    return runs(content)


def _is_negative(body: Pixels) -> bool:
    dark, middle = percentiles(body, 20, 50)
    return bool(middle > 140 and dark > 70)


def _is_linear(body: Pixels) -> bool:
    """Only the brightest layer shows. A margin above or below must not count as dim retina."""
    share = min(0.7 * body.shape[1] / len(body), 1)
    faint, bright = percentiles(body, 100 - 7 * share, 100 - 0.1 * share)
    return bool(faint < LINEAR_SHARE * bright and bright > 8)


def _kind(panel: Pixels, whole: tuple[int, ...]) -> Literal["scan", "furniture", "unknown"]:
    """A scan has layers that run one way, a dark ground, and greys, which text lacks."""
    if max(panel.shape) < 0.08 * max(whole) or min(panel.shape) < 0.06 * min(whole):
        return "furniture"
    darkest, typical, upper, bright = percentiles(panel, 1, 50, 70, 99)
    smooth: Any = cv2.GaussianBlur(panel.astype(np.float32), (0, 0), max(panel.shape) / 50)
    down, across = (np.abs(np.diff(smooth, axis=axis)).mean() + 1e-6 for axis in (0, 1))
    blank = (np.abs(panel - typical) < 3).mean()
    writing = blank > 0.4 and np.abs(panel - smooth).mean() > 0.6 * smooth.std()
    wedge = (np.abs(panel - 127.5) > 90).mean() > 0.95 and (panel > 244).mean() > 0.02
    if writing or wedge or bright - darkest < 16:
        return "furniture"
    layered = max(down / across, 0.6 * across / down)
    dark_ground = typical < 0.45 * bright or 255 - typical < 0.4 * (255 - darkest)
    if layered > 1.55 and dark_ground:
        return "scan"
    return "furniture" if layered < 2.2 and upper > 0.45 * bright else "unknown"


def _are_several(small: Pixels, boxes: list[Box]) -> bool:
    """Not one scan with a faint membrane above it, or with a blink, which the gate judges."""
    levels = [percentiles(_part(small, box), 1, 99) for box in boxes]
    contrasts = [high - low for low, high in levels]
    boxes = [b for b, each in zip(boxes, contrasts, strict=True) if each > 0.4 * max(contrasts)]
    if len(boxes) < 2:
        return False
    left, top, right, bottom = _around(boxes)
    gap = small[top:bottom, min(box[2] for box in boxes) : max(box[0] for box in boxes)]
    return not (gap.size and gap.max() < 24 and right - left < 2.7 * len(small))


def _with_background(small: Pixels, scan: Box, panels: list[Box]) -> Box:
    """The vitreous of a clean scan is as plain as a margin, and belongs to it."""
    left, top, right, bottom = scan
    levels = small[:, left:right].mean(1)
    ground = levels > 200 if _is_negative(_part(small, scan)) else levels < 55
    for other in panels:
        sizeable = (other[2] - other[0]) * (other[3] - other[1]) > 0.02 * small.size
        if sizeable and other[0] < right and other[2] > left:
            ground[other[1] : other[3]] = False
    while top > 0 and ground[top - 1]:
        top -= 1
    while bottom < len(small) and ground[bottom]:
        bottom += 1
    return left, top, right, bottom


def _cut(picture: Picture, box: Box, step: int) -> Picture:
    left, top, right, bottom = (edge * step for edge in box)
    x, y = picture.width / picture.pixels.shape[1], picture.height / len(picture.pixels)
    return Picture(
        np.ascontiguousarray(picture.pixels[top:bottom, left:right]),
        round((right - left) * x),
        round((bottom - top) * y),
        origin=(round(left * x), round(top * y)),
    )


def _negated(picture: Picture) -> Picture:
    return replace(picture, pixels=~picture.pixels, enlarge=None)


def _has_two_bands(body: Pixels) -> bool:
    """Two scans one above the other, with no line between them."""
    ordered = np.sort(body[:, ::8].astype(np.int32), axis=1)  # numpy sorts bytes more slowly
    middle = ordered[:, body.shape[1] // 16, None].astype(np.uint8)
    thinnest = np.ones((max(len(body) // 40, 3), 1), np.uint8)  # a scale bar is no retina
    rows = cv2.morphologyEx(middle - middle.min(), cv2.MORPH_OPEN, thinnest).ravel()
    peaks = np.minimum(np.maximum.accumulate(rows), np.maximum.accumulate(rows[::-1])[::-1])
    between = (peaks > max(0.5 * rows.max(), 10)) & (rows < 0.3 * peaks)
    return bool(between.mean() > 0.2)
