"""Activation maps as PNGs, and drawn on the image."""

import base64
import io

import imagecodecs
import numpy as np
from PIL import Image

from maculens.analysis.results import ActivationMap
from maculens.bundle.sampling import Scores
from maculens.imaging.preparation import Box
from maculens.imaging.source import Picture

OVERLAY_SIDE = 512
CYAN = (0, 229, 255)  # absent from a retina, and distinct from its red for colour-blind readers
MAGENTA = (255, 0, 255)
Colour = tuple[int, int, int]


class Canvas:
    """A small copy of the picture to draw on. It carries none of the file's metadata."""

    def __init__(self, picture: Picture, side: int = OVERLAY_SIDE) -> None:
        self._scale = side / max(picture.width, picture.height)
        size = [max(round(length * self._scale), 1) for length in (picture.width, picture.height)]
        resized = picture.image.resize(
            (size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2
        )
        self.image = resized.convert("RGB")
        self.image.info = {}

    def draw(self, levels: Image.Image, box: Box, colour: Colour = CYAN) -> Image.Image:
        left, top, right, bottom = (round(edge * self._scale) for edge in box)
        size = (max(right - left, 1), max(bottom - top, 1))
        opacity = levels.point(lambda level: level * 0.6).resize(size, Image.Resampling.BILINEAR)
        drawn = self.image.copy()
        drawn.paste(colour, (left, top), opacity)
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
    levels = (cells * 255).round().astype(np.uint8)
    row, column = np.unravel_index(cells.argmax(), cells.shape)
    left, top, right, bottom = box
    peak = (
        int(left + (column + 0.5) * (right - left) / cells.shape[1]),
        int(top + (row + 0.5) * (bottom - top) / cells.shape[0]),
    )
    return ActivationMap(
        png=base64.b64encode(imagecodecs.png_encode(levels, 1)).decode(),
        box=box,
        frame=frame,
        peak=peak if present else None,
        overlay=encode_jpeg(canvas.draw(Image.fromarray(levels), box, colour)) if canvas else None,
    )


def render_preview(picture: Picture, side: int) -> str:
    return encode_jpeg(Canvas(picture, min(side, max(picture.image.size))).image)


def read_levels(activation_map: ActivationMap) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(activation_map.png)))


def encode_jpeg(image: Image.Image) -> str:
    saved = io.BytesIO()
    image.save(saved, "JPEG", quality=85)
    return base64.b64encode(saved.getvalue()).decode()
