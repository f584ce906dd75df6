"""Activation maps as PNGs, and drawn on the image."""

import base64
import io

import cv2
import imagecodecs
import numpy as np
from PIL import Image, ImageDraw

from maculens.analysis.results import ActivationMap
from maculens.bundle.sampling import Scores
from maculens.imaging.samples import resized
from maculens.imaging.source import Box, Picture, Pixels

OVERLAY_SIDE = 512
CYAN = (0, 229, 255)  # absent from a retina, and distinct from its red for colour-blind readers
MAGENTA = (255, 0, 255)
Colour = tuple[int, int, int]


class Canvas:
    """A small copy of the picture to draw on. It carries none of the file's metadata."""

    def __init__(self, picture: Picture, side: int = OVERLAY_SIDE) -> None:
        self._scale = side / max(picture.width, picture.height)
        width, height = (max(round(n * self._scale), 1) for n in (picture.width, picture.height))
        self.image = Image.fromarray(resized(picture.pixels, (width, height))).convert("RGB")

    def draw(
        self,
        levels: Image.Image,
        box: Box,
        colour: Colour = CYAN,
        ring: tuple[int, int] | None = None,
    ) -> Image.Image:
        """A ring marks a place even where the picture is printed without colour."""
        left, top, right, bottom = (round(edge * self._scale) for edge in box)
        size = (max(right - left, 1), max(bottom - top, 1))
        opacity = levels.point(lambda level: level * 0.6).resize(size, Image.Resampling.BILINEAR)
        drawn = self.image.copy()
        drawn.paste(colour, (left, top), opacity)
        if ring:
            pen, centre = ImageDraw.Draw(drawn), (ring[0] * self._scale, ring[1] * self._scale)
            pen.circle(centre, 24, outline="black", width=7)
            pen.circle(centre, 22, outline="white", width=3)
        return drawn


def render_map(
    cells: Scores,
    box: Box,
    *,
    present: bool,
    canvas: Canvas | None,
    frame: int | None,
    colour: Colour = CYAN,
) -> ActivationMap:
    levels = np.asarray(cv2.convertScaleAbs(cells, alpha=255), np.uint8)
    return ActivationMap(
        png=base64.b64encode(_png_of(levels)).decode(),
        box=box,
        frame=frame,
        peak=_peak(cells, box) if present else None,
        overlay=encode_jpeg(canvas.draw(Image.fromarray(levels), box, colour)) if canvas else None,
    )


def _png_of(levels: Pixels) -> bytes:
    """One filter and runs alone: a tenth larger than the best, in half of the time."""
    png = imagecodecs.PNG
    return bytes(
        imagecodecs.png_encode(levels, 1, strategy=png.STRATEGY.RLE, filter=png.FILTER.SUB)
    )


def _peak(cells: Scores, box: Box) -> tuple[int, int]:
    row, column = divmod(int(cells.argmax()), cells.shape[1])
    left, top, right, bottom = box
    return (
        int(left + (column + 0.5) * (right - left) / cells.shape[1]),
        int(top + (row + 0.5) * (bottom - top) / cells.shape[0]),
    )


def render_preview(picture: Picture, side: int) -> str:
    return encode_jpeg(Canvas(picture, min(side, max(picture.pixels.shape[:2]))).image)


def read_levels(activation_map: ActivationMap) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(activation_map.png)))


def jpeg_of(image: Image.Image) -> bytes:
    saved = io.BytesIO()
    image.save(saved, "JPEG", quality=85)
    return saved.getvalue()


def encode_jpeg(image: Image.Image) -> str:
    return base64.b64encode(jpeg_of(image)).decode()
