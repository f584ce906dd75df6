"""Drawn stand-ins for retinal pictures, and a label table of them."""

import csv
import io

import numpy as np
import tifffile
from PIL import Image, ImageDraw

RECIPE = """
name = "toy"
version = "0.1"
modality = "fundus"
passes = 20

[preprocessing]
mode = "RGB"
width = 64
height = 64
crop = "field_of_view"

[network]
trunk = "test_convnext"
pretrained = false
stages = [1]
width = 32
top_k = 2
context = 8

[schedule]
epochs = 12
batch = 8
trunk_rate = 2e-3
head_rate = 5e-3
averaging = 0.8

[augmentation]
effects = { tone = 0.5, resolution = 0.2 }

[crops]
size = 32
count = 4

[gate]
examples = 400

[vocabulary]
exclusive = false
not_assessed = ["ped"]
classes.amd = { display = "AMD", definition = "A drawn spot.", signs = ["drusen"] }
lesions.drusen = { display = "Drusen", definition = "The spot.", priority = "routine" }
"""


def fundus(seed=0, *, spot=None, side=128):
    """An orange disc with vessels, and a yellow spot at the given share of its width and height."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (side, side), (int(rng.integers(170, 210)), 90, 40))
    draw = ImageDraw.Draw(image)
    for end in rng.uniform(0, side, (8, 2)):
        draw.line((side * 0.8, side * 0.5, *end), (120, 40, 20), max(side // 64, 1))
    if spot:
        draw.circle((spot[0] * side, spot[1] * side), side * 0.06, (255, 240, 130))
    aperture = Image.new("L", image.size)
    ImageDraw.Draw(aperture).ellipse((0, 0, side - 1, side - 1), 255)
    return Image.composite(image, Image.new("RGB", image.size), aperture)


def b_scan(seed=0, size=(192, 128)):
    """Speckle with a bright, curved band."""
    width, height = size
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    band = 180 * np.exp(-(((y - 0.45 - 0.3 * (x - 0.5) ** 2) / 0.06) ** 2))
    speckle = np.random.default_rng(seed).normal(35, 8, band.shape)
    return Image.fromarray((band + speckle).clip(0, 255).astype(np.uint8))


def encoded(image, format="PNG", **options):
    saved = io.BytesIO()
    image.save(saved, format, **options)
    return saved.getvalue()


def distance(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).mean()


def deep(image, bits):
    return (np.asarray(image) * ((2**bits - 1) / 255)).round().astype(np.uint16)


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def write_table(folder, count=120):
    rng = np.random.default_rng(0)
    (folder / "masks" / "drusen").mkdir(parents=True)
    rows = [["image", "patient", "split", "amd", "drusen", "source_label"]]
    for index in range(count):
        spot = tuple(rng.uniform(0.3, 0.7, 2)) if index % 2 else None
        fundus(index, spot=spot).save(folder / f"{index}.png")
        if spot:
            mask = Image.new("L", (128, 128))
            ImageDraw.Draw(mask).circle((spot[0] * 128, spot[1] * 128), 8, 255)
            mask.save(folder / "masks" / "drusen" / f"{index}.png")
        split = ("train", "train", "train", "val", "test")[index % 5]
        drusen = "" if index % 7 == 0 else index % 2
        rows.append([f"{index}.png", f"p{index}", split, index % 2, drusen, "<b>drawn</b>"])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def volume(slices):
    """A stack from a letter for each B-scan: `.` healthy, `x` with a lesion, `_` unreadable."""
    stack = np.stack([b_scan(seed, (64, 64)) for seed in range(len(slices))])
    for frame, kind in zip(stack, slices, strict=True):
        if kind == "x":
            frame[24:32, 16:24] = 255
        elif kind == "_":
            frame[:] = 2
    return stack


def in_rainbow(scan):
    """Black, blue, green, yellow, red and white, evenly spaced."""
    anchors = [(0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0), (255, 255, 255)]
    places = np.asarray(scan) / 255 * (len(anchors) - 1)
    channels = [np.interp(places, range(len(anchors)), each) for each in zip(*anchors, strict=True)]
    return Image.fromarray(np.dstack(channels).round().astype(np.uint8))
