"""Pictures as they are really sent: all of each is read, or it is refused with its true cause."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from generated import b_scan, distance, encoded, fundus, in_rainbow, tiff, volume
from maculens.errors import DamagedImage, ImageTooLarge
from maculens.imaging.decoding import decode, open_source
from maculens.imaging.preparation import Preprocessing, prepare
from maculens.imaging.recognition import recognise
from maculens.imaging.source import Limits

WELL, SICK = (np.asarray(fundus(spot=spot, side=256)) for spot in (None, (0.31, 0.69)))
Y, X = np.mgrid[:256, :256]
SCAN = b_scan(size=(512, 320))
STEPS = {
    "fundus": Preprocessing(mode="RGB", width=128, height=128, crop="field_of_view"),
    "oct": Preprocessing(mode="L", width=128, height=80, crop="flat_margins"),
}


def seen(picture):
    modality, tidied = recognise(decode(encoded(Image.fromarray(np.asarray(picture)))))
    return modality, prepare(tidied, STEPS[modality])


def blacked(where):
    return np.where(where[..., None], 0, WELL).astype(np.uint8)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.hstack([WELL, SICK]), "several_photographs"),
        (np.vstack([WELL, SICK]), "several_photographs"),
        (np.hstack([WELL, np.zeros_like(WELL), SICK]), "several_photographs"),
        (
            np.hstack([WELL, np.pad(SICK[::3, ::3], ((85, 85), (9, 0), (0, 0)))]),
            "several_photographs",
        ),
        (np.tile(WELL, (2, 2, 1)), "several_photographs"),
        (blacked(X < 128), "hidden"),
        (blacked(Y > 128), "hidden"),
        (blacked(X > Y), "hidden"),
        (blacked(np.hypot(X - 128, Y - 128) < 40), "hidden"),
        (WELL[:, 128:], "hidden"),
    ],
)
def test_a_photograph_that_would_be_read_in_part_is_refused(analyzer, pixels, cause):
    analysis = analyzer.analyze(encoded(Image.fromarray(pixels), "JPEG"))
    assert (analysis.cause, analysis.referral.action) == (cause, "retake")


def test_two_photographs_in_one_jpeg_are_refused(analyzer):
    file = encoded(
        Image.fromarray(WELL), "MPO", save_all=True, append_images=[Image.fromarray(SICK)]
    )
    assert analyzer.analyze(file).cause == "several_photographs"


def test_a_field_that_the_sensor_cuts_at_two_sides_is_whole():
    assert seen(WELL[28:-28])[1].refusal is None


@pytest.mark.parametrize("surround", [(255, 255, 255), (40, 40, 40), (228, 222, 210), (20, 24, 60)])
@pytest.mark.parametrize("masked", [False, True], ids=["bare", "slide"])
def test_any_plain_surround_gives_the_black_twin(surround, masked):
    pixels = (
        SICK if masked else np.where(SICK.any(2, keepdims=True), SICK, surround).astype(np.uint8)
    )
    modality, framed = seen(ImageOps.expand(Image.fromarray(pixels), (90, 20), surround))
    assert (modality, framed.refusal) == ("fundus", None)
    assert framed.box == pytest.approx((90, 20, 346, 276), abs=3)
    assert distance(framed.pixels, seen(SICK)[1].pixels) < 3


def test_filtered_and_linear_input_is_named(analyzer):
    blurred = np.asarray(Image.fromarray(SICK).filter(ImageFilter.GaussianBlur(5)), np.float32)
    filtered = (4 * (SICK - blurred) + 128).clip(0, 255).astype(np.uint8)
    linear = np.exp(np.asarray(SCAN, np.float32) / 255 * 8.3 - 8.3)
    assert analyzer.analyze(encoded(Image.fromarray(filtered))).cause == "filtered"
    assert analyzer.analyze(tiff(linear)).cause == "linear"


def with_calipers():
    drawn = SCAN.convert("RGB")
    ImageDraw.Draw(drawn).line([(200, 100), (200, 190), (330, 150)], "lime", 2)
    return drawn


@pytest.mark.parametrize("export", [ImageOps.invert(SCAN), in_rainbow(SCAN), with_calipers()])
def test_a_scan_in_other_colours_gives_the_grey_twin(export):
    modality, prepared = seen(export)
    assert (modality, distance(prepared.pixels, seen(SCAN)[1].pixels) < 1.5) == ("oct", True)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(("gutter", "page"), [(0, "black"), (12, "white")])
def test_the_scan_is_found_beside_its_locator_and_text(mode, gutter, page):
    sheet = Image.new(mode, (832 + gutter, 400), page)
    sheet.paste(fundus(side=460).crop((70, 70, 390, 390)).convert(mode), (0, 0))
    sheet.paste(SCAN, (320 + gutter, 0))
    ImageDraw.Draw(sheet).text((10, 360), "02/01/2026, OD, ART 100, Q: 31", "grey", font_size=20)
    modality, prepared = seen(sheet)
    assert (modality, prepared.refusal) == ("oct", None)
    assert prepared.box == pytest.approx((320 + gutter, 0, 832 + gutter, 320), abs=12)


@pytest.mark.parametrize(("axis", "gutter"), [(0, 10), (0, 0), (1, 10)])
def test_two_scans_in_one_picture_are_refused(axis, gutter):
    padding = [(0, gutter) if each == axis else (0, 0) for each in (0, 1)]
    both = np.concatenate([np.pad(SCAN, padding, constant_values=255), SCAN], axis)
    assert seen(both)[1].refusal.cause == "several_scans"


def heidelberg(stack, *, pattern=3, cup=0):
    """The layout of a .vol file, with its linear intensities and its mark for no data."""
    count, height, width = stack.shape
    file = io.BytesIO()
    head = struct.pack(
        "<12s3I3d2I2dId4sQiI",
        b"HSF-OCT-103",
        width,
        count,
        height,
        0.01,
        0.1,
        0.004,
        8,
        8,
        0,
        0,
        30,
        0,
        b"OS",
        0,
        pattern,
        256 + 8 * width,
    )
    file.write(head.ljust(2048, b"\0") + bytes(64))
    for levels in stack:
        linear = (np.exp(levels / 255 * 8.285 - 8.3) - 2.44e-4).clip(0).astype("<f4")
        linear[:, 0] = np.finfo(np.float32).max
        layers = np.repeat(np.array([20 + cup, 40], "<f4"), width).tobytes()
        file.write(
            struct.pack("<12sI4d2I", b"HSF-BS-103", 256 + 8 * width, 0, 0, 0, 0, 2, 256).ljust(
                256, b"\0"
            )
        )
        file.write(layers + linear.tobytes())
    return file.getvalue()


def test_a_heidelberg_volume_gives_its_eye_and_the_answer_of_its_b_scans(analyzer):
    analysis = analyzer.analyze(heidelberg(volume(".....xx.....")))
    assert (analysis.laterality, analysis.diagnosis.label, analysis.deciding_frames) == (
        "L",
        "amd",
        [6, 7],
    )


@pytest.mark.parametrize("kind", [{"pattern": 2}, {"cup": 40}], ids=["circle", "disc"])
def test_a_heidelberg_scan_of_the_disc_is_unsupported(analyzer, kind):
    analysis = analyzer.analyze(heidelberg(volume("."), **kind))
    assert (analysis.status, "optic disc" in analysis.detail) == ("unsupported", True)


def test_a_heidelberg_file_is_held_to_the_limits():
    file = heidelberg(volume("..."))
    with pytest.raises(ImageTooLarge):
        open_source(file, Limits(frames=2))
    with pytest.raises(DamagedImage):
        open_source(file[:-9])
