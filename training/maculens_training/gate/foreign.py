"""Pictures that no model should read: drawn from nothing, or a retina made unrecognisable."""

import math
import string

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont, ImageOps

from maculens_training.gate.drawing import add_noise, circular, smooth_field

SIDE = 384
SIZE = (SIDE, SIDE)


def foreign_picture(retina: Image.Image, rng: Generator) -> Image.Image:
    if rng.random() < 0.25:
        return _misassembled(retina, rng)
    picture = _drawing(rng)
    if rng.random() < 0.4:
        picture = Image.composite(picture, _drawing(rng), _blobs(rng))
    if rng.random() < 0.5:  # a retina's palette and outline must not be enough to pass
        tint = retina.convert("RGB").resize((3, 3)).getpixel((1, 1))
        picture = ImageOps.colorize(picture.convert("L"), "black", "wheat", tint)  # type: ignore[arg-type]
    if rng.random() < 0.35:
        picture = circular(picture)
    picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5))).convert(retina.mode)
    return add_noise(picture, rng.choice([0, 3, 20]) * rng.random(), rng)


def _misassembled(retina: Image.Image, rng: Generator) -> Image.Image:
    kind = rng.integers(5)
    if kind == 0:
        return ImageOps.invert(retina)
    if kind == 1:  # several pictures on one sheet
        columns, rows = [(2, 1), (1, 2), (2, 2), (3, 2), (3, 3)][rng.integers(5)]
        tiles = np.tile(np.asarray(retina.convert("RGB").resize(SIZE)), (rows, columns, 1))
        return Image.fromarray(tiles).resize(SIZE).convert(retina.mode)
    if kind == 2:  # a small part of a report or a screen
        page = _drawing(rng).convert(retina.mode)
        side = int(SIDE * rng.uniform(0.3, 0.55))
        page.paste(retina.resize((side, side)), tuple(rng.integers(SIDE - side, size=2).tolist()))
        return page
    if retina.mode == "L":
        return retina.rotate(rng.uniform(70, 290), Image.Resampling.BILINEAR)
    order = [(1, 0, 2), (2, 0, 1), (0, 0, 2), (0, 2, 0)][rng.integers(4)]
    return Image.merge("RGB", [retina.getchannel(channel) for channel in order])


def _drawing(rng: Generator) -> Image.Image:
    kinds = (_shapes, _shapes, _clouds, _text, _pattern, _bodies, _bodies, _branches)
    return kinds[rng.integers(len(kinds))](rng).convert("RGB")


def _colour(rng: Generator) -> tuple[int, ...]:
    return tuple((rng.integers(256) + rng.normal(0, 45, 3)).clip(0, 255).astype(int).tolist())


def _texture(rng: Generator) -> Image.Image:
    roughness = rng.uniform(0.2, 1.2)
    octaves = (3, 6, 12, 24, 48, 128)
    total = sum(np.asarray(smooth_field(SIZE, n, rng), np.float32) / n**roughness for n in octaves)
    return Image.fromarray(((total - np.min(total)) * 255 / np.ptp(total)).astype(np.uint8))


def _blobs(rng: Generator) -> Image.Image:
    level, edge = rng.uniform(100, 190), rng.uniform(2, 30)
    field = smooth_field(SIZE, int(rng.integers(3, 8)), rng)
    return field.point(lambda value: min(max((value - level) * edge, 0), 255))


def _clouds(rng: Generator) -> Image.Image:
    return ImageOps.colorize(_texture(rng), _colour(rng), _colour(rng), _colour(rng))


def _shapes(rng: Generator) -> Image.Image:
    picture = Image.new("RGB", SIZE, _colour(rng) if rng.random() < 0.7 else 0)
    draw = ImageDraw.Draw(picture)
    largest = rng.uniform(2, 5.5)
    for radius in np.sort(np.exp(rng.uniform(0.5, largest, int(np.exp(rng.uniform(1, 6))))))[::-1]:
        centre = rng.uniform(0, SIDE, 2)
        if rng.random() < 0.5:
            half = radius * rng.uniform(0.3, 1, 2)
            draw.ellipse([*(centre - half), *(centre + half)], _colour(rng))
        else:
            draw.polygon((centre + rng.normal(0, radius, (4, 2))).ravel().tolist(), _colour(rng))
    return Image.blend(picture, _clouds(rng), rng.uniform(0, 0.5))


def _text(rng: Generator) -> Image.Image:
    paper = int(rng.choice([0, 30, 200, 255]))
    picture = Image.new("L", SIZE, paper)
    size = int(rng.integers(9, 48))
    letters = list(string.ascii_letters + string.digits + " " * 12)
    lines = ["".join(rng.choice(letters, 700 // size)) for _ in range(rng.integers(1, 350 // size))]
    corner = tuple(rng.uniform(0, 100, 2))
    ImageDraw.Draw(picture).text(
        corner, "\n".join(lines), 255 - paper, ImageFont.load_default(size)
    )
    return picture.rotate(rng.normal(0, 6), Image.Resampling.BILINEAR, fillcolor=paper)


def _pattern(rng: Generator) -> Image.Image:
    y, x = np.mgrid[:SIDE, :SIDE] - rng.uniform(0, SIDE, (2, 1, 1))
    angle = rng.choice([math.pi / 2, rng.uniform(0, math.pi)])
    phase = np.hypot(x, y) if rng.random() < 0.3 else x * math.cos(angle) + y * math.sin(angle)
    waves = np.sin(phase / np.exp(rng.uniform(0, 5))) * np.exp(rng.uniform(4, 7)) + 128
    levels = Image.fromarray(waves.clip(0, 255).astype(np.uint8))
    return ImageOps.colorize(levels, _colour(rng), _colour(rng))


def _bodies(rng: Generator) -> Image.Image:
    """Textured masses with bright rims on a dark ground, as other medical images have."""
    outline = _blobs(rng)
    body = ImageChops.multiply(outline, _texture(rng))
    rim = outline.filter(ImageFilter.GaussianBlur(rng.uniform(1, 8))).point(
        lambda value: value * (255 - value) / 70
    )
    picture = ImageChops.add(
        body, ImageChops.multiply(rim, _texture(rng)), offset=int(rng.integers(50))
    )
    return add_noise(picture, rng.uniform(0, 25), rng)


def _branches(rng: Generator) -> Image.Image:
    """A grey vessel tree, as in angiograms and red-free photographs."""
    bright = rng.random() < 0.5
    picture = _texture(rng).point(lambda value: value * 0.4 + (10 if bright else 80))
    draw = ImageDraw.Draw(picture)
    root = rng.uniform(0.15, 0.85, 2) * SIDE
    tips = [(root, angle, rng.uniform(2, 5)) for angle in rng.uniform(0, 2 * math.pi, 8)]
    for _ in range(600):
        start, angle, width = tips.pop(0)
        end = start + 12 * np.array([math.cos(angle), math.sin(angle)])
        draw.line([*start, *end], 220 if bright else 60, max(round(width), 1))
        tips.append((end, angle + rng.normal(0, 0.2), width * 0.96))
        if rng.random() < 0.1:
            tips.append((end, angle + rng.choice([-0.8, 0.8]), width * 0.7))
    draw.circle(tuple(root), rng.uniform(6, 28), 210)
    return circular(picture).filter(ImageFilter.GaussianBlur(1))
