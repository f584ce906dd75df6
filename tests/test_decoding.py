"""Every way to save a picture gives the pixels of its plain twin, or a refusal."""

import contextlib
import io
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from generated import b_scan, deep, distance, encoded, fundus, tiff
from maculens.errors import DamagedImage, ImageTooLarge, RequestError
from maculens.imaging.decoding import decode, open_source
from maculens.imaging.photograph import SHADOW, fault_in
from maculens.imaging.preparation import Prepared, Preprocessing, prepare
from maculens.imaging.source import Limits

COLOUR = ImageOps.expand(fundus(spot=(0.3, 0.6)), (30, 0, 2, 0))
GREY = b_scan()
FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "JPEG2000"]
FUNDUS = Preprocessing(mode="RGB", width=448, height=448, crop="field_of_view")
OCT = Preprocessing(
    mode="L",
    width=192,
    height=128,
    crop="flat_margins",
    filters=("blank_white_borders", "scale_by_percentiles"),
)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert distance(decode(encoded(COLOUR, format)).image, COLOUR) < 4


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
def test_a_truncated_file_is_refused(format, kept):
    data = encoded(COLOUR, format)
    with pytest.raises(DamagedImage):
        decode(data[: int(len(data) * kept)])


def test_a_cut_jpeg_with_an_end_marker_is_refused():
    data = encoded(COLOUR, "JPEG")
    with pytest.raises(DamagedImage):
        decode(data[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("image", [GREY, COLOUR])
@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("write", [imagecodecs.png_encode, tiff, lambda a: tiff(a, byteorder=">")])
def test_deep_samples_give_the_8_bit_twin(image, bits, write):
    assert distance(decode(write(deep(image, bits))).image, image) == 0


@pytest.mark.parametrize(
    ("data", "twin"),
    [
        (tiff(np.asarray(GREY, np.float32) / 255), GREY),
        (tiff(~deep(GREY, 16), photometric="miniswhite"), GREY),
        (
            tiff(np.moveaxis(np.asarray(COLOUR), 2, 0), photometric="rgb", planarconfig="separate"),
            COLOUR,
        ),
        (
            tiff(np.moveaxis(deep(COLOUR, 12), 2, 0), photometric="rgb", planarconfig="separate"),
            COLOUR,
        ),
        (encoded(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR),
        (encoded(COLOUR.convert("RGBA")), COLOUR),
        (encoded(COLOUR.quantize()), COLOUR),
        (
            encoded(COLOUR, "MPO", quality=98, subsampling=0, save_all=True, append_images=[GREY]),
            COLOUR,
        ),
    ],
    ids=["float", "white_is_zero", "planar", "deep_planar", "cmyk", "rgba", "palette", "mpo"],
)
def test_other_layouts_give_the_plain_twin(data, twin):
    assert distance(decode(data).image, twin) < 1


def with_bad_comment(png):
    return png[:33] + b"\0\0\0\3tEXta\0b" + bytes(4) + png[33:]


def marked(value, dtype, scale):
    levels = (np.asarray(GREY) * scale).astype(dtype)
    levels[0, :6] = value
    return tiff(levels)


@pytest.mark.parametrize(
    "data",
    [
        encoded(
            GREY, "JPEG", quality=100, exif=b"Exif\0\0http://ns.adobe.com/xap/1.0/\0", dpi=(72, 72)
        ),
        encoded(GREY, "JPEG", quality=100) + bytes(999),
        with_bad_comment(encoded(GREY)),
        encoded(GREY)[:-12],
        marked(np.finfo(np.float32).max, np.float32, 1 / 255),
        marked(np.nan, np.float32, 1 / 255),
        marked(-9999, np.float32, 1.0),
        marked(65535, np.uint16, 16.0),
    ],
    ids=["not_exif", "padding", "checksum", "no_end", "largest", "nan", "negative", "hot_pixels"],
)
def test_a_harmless_fault_changes_nothing(data):
    assert distance(decode(data).image, GREY) < 0.2


def test_a_dark_picture_made_wide_stays_dark():
    dark = np.asarray(COLOUR) // 20
    assert distance(decode(imagecodecs.png_encode(deep(dark, 16))).image, dark) == 0


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.stack([GREY, GREY.rotate(180)]), imagej=True, truncate=True),
        tiff(np.stack([GREY, GREY.rotate(180)]), truncate=True),
        encoded(GREY, "MPO", quality=100, save_all=True, append_images=[GREY.rotate(180)]),
        b"".join(encoded(each, "JPEG", quality=100) for each in (GREY, GREY.rotate(180))),
    ],
    ids=["imagej", "tifffile", "mpo", "joined_jpegs"],
)
def test_each_picture_of_a_file_is_read(data):
    first, second = open_source(data).frames()
    assert max(distance(first.image, GREY), distance(second.image, GREY.rotate(180))) < 3


def test_colour_under_zero_alpha_stays_hidden():
    assert decode(encoded(Image.new("RGBA", (9, 9), (255, 0, 0, 0)))).image.getbbox() is None


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(6, "ROTATE_90"), (3, "ROTATE_180"), (5, "TRANSPOSE")]
)
def test_exif_orientation_gives_the_upright_twin(format, orientation, turn):
    upright = COLOUR.resize((1250, 1000))
    exif = Image.Exif()
    exif[274] = orientation
    picture = decode(encoded(upright.transpose(Image.Transpose[turn]), format, exif=exif))
    assert (picture.width, picture.height) == upright.size
    assert distance(picture.image.resize(COLOUR.size), COLOUR) < 4


def test_a_tiff_thumbnail_is_no_frame():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(np.asarray(GREY)[::4, ::4], subfiletype=1)
        writer.write(np.asarray(GREY))
    assert [distance(p.image, GREY) for p in open_source(file.getvalue()).frames()] == [0]


@pytest.mark.parametrize("limits", [Limits(frames=3), Limits(volume_bytes=3 * 192 * 128)])
def test_a_volume_past_its_limits_is_refused(limits):
    with pytest.raises(ImageTooLarge):
        open_source(tiff(np.stack([GREY] * 5)), limits)


def test_a_large_jpeg_is_decoded_at_a_reduced_scale():
    assert decode(encoded(fundus(side=2000), "JPEG")).image.size == (500, 500)


@pytest.mark.parametrize(
    ("size", "levels", "width"),
    [((1800, 1800), 5, 450), ((1801, 1800), 5, 901), ((1800, 1800), 0, 1800)],
)
def test_a_large_jpeg_2000_is_decoded_as_small_as_it_allows(size, levels, width):
    picture = decode(encoded(COLOUR.resize(size), "JPEG2000", num_resolutions=levels + 1))
    assert (picture.width, picture.image.width) == (size[0], width)
    assert distance(picture.image.resize(COLOUR.size, reducing_gap=2), COLOUR) < 2


def test_a_wide_margin_costs_no_detail():
    photograph = fundus(side=512)
    plain, framed = (
        prepare(decode(encoded(image, "JPEG", quality=95)), FUNDUS)
        for image in (photograph, ImageOps.expand(photograph, 704))
    )
    assert distance(plain.pixels, framed.pixels) < 0.5


@pytest.mark.parametrize("frame", [0, 255])
def test_a_frame_around_a_b_scan_is_cut_off(frame):
    plain, framed = (
        prepare(decode(encoded(i)), OCT) for i in (GREY, ImageOps.expand(GREY, 40, frame))
    )
    assert (distance(plain.pixels, framed.pixels), framed.box) == (0, (40, 40, 232, 168))


def test_white_wedges_become_background():
    turned = GREY.rotate(6, fillcolor=255)
    assert prepare(decode(encoded(turned)), OCT).pixels[:8].max() < 80


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@given(
    st.sampled_from([encoded(COLOUR, format) for format in FORMATS]),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_a_mutated_file_is_read_or_refused(analyzer, data, changes):
    mutated = bytearray(data)
    for at, value in changes:
        mutated[at] = value
    with contextlib.suppress(RequestError):
        analysis = analyzer.analyze(bytes(mutated))
        assert (analysis.status == "ok") == (analysis.diagnosis is not None)


def with_more_rows_than_it_holds(png):
    header = png[12:20] + (2 * COLOUR.height).to_bytes(4) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d[: len(d) // 2],
        lambda d: d[:200] + bytes(9) + d[209:],
        with_more_rows_than_it_holds,
    ],
)
def test_a_damaged_png_leaves_no_memory_behind(damage):
    data = damage(encoded(COLOUR))
    tracemalloc.start()
    for _ in range(20):
        with pytest.raises(DamagedImage):
            decode(data)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5 * np.asarray(COLOUR).nbytes


def test_a_dark_middle_is_a_shadow_in_a_photograph_but_not_in_a_colour_b_scan():
    pixels = np.full((128, 128, 3), 150, np.uint8)
    pixels[44:84, 44:84] = 10
    prepared = Prepared(pixels, (0, 0, 128, 128))
    assert (fault_in(prepared, "fundus"), fault_in(prepared, "oct")) == (SHADOW, None)
