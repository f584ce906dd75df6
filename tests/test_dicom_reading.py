import contextlib
import struct

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import config, uid
from pydicom.encaps import encapsulate

from dicoms import dataset, dicom, encapsulated, item, saved, tool
from generated import b_scan, deep, distance, encoded, fundus, volume
from maculens import errors
from maculens.imaging.decoding import decode, open_source
from maculens.imaging.source import Limits

COLOUR, GREY = fundus(spot=(0.31, 0.69)), b_scan()
RGB, LEVELS = np.asarray(COLOUR), np.asarray(GREY)
JPEG = encoded(COLOUR, "JPEG", quality=95, subsampling=1)
J2K = imagecodecs.jpeg2k_encode(RGB, codecformat="j2k")


def in_syntax(syntax):
    made = dataset(RGB)
    made.file_meta.TransferSyntaxUID = syntax
    return saved(made)


def bare(implicit):
    made = dataset(RGB)
    del made.file_meta
    return saved(made, implicit_vr=implicit, little_endian=True)


TWINS = {
    "plain": (dicom(RGB), COLOUR),
    "16_bit_colour": (dicom(deep(RGB, 16)), COLOUR),
    "12_bits_in_16": (dicom(deep(GREY, 12), bits=12), GREY),
    "12_bits_declared_16": (dicom(deep(GREY, 12)), GREY),
    "monochrome1": (dicom(~LEVELS, space="MONOCHROME1"), GREY),
    "monochrome1_window": (
        dicom(
            1000 + (~LEVELS).astype(np.uint16),
            space="MONOCHROME1",
            WindowCenter=1128,
            WindowWidth=256,
        ),
        GREY,
    ),
    "rescale_window": (
        dicom(
            LEVELS.astype(np.int16) * 4 - 500,
            RescaleSlope=0.25,
            RescaleIntercept=125,
            WindowCenter=[128, 5],
            WindowWidth=[256, 9],
        ),
        GREY,
    ),
    "planar": (
        dicom(RGB, PlanarConfiguration=1, PixelData=np.moveaxis(RGB, 2, 0).tobytes()),
        COLOUR,
    ),
    "ybr_full": (dicom(COLOUR.convert("YCbCr"), space="YBR_FULL"), COLOUR),
    "jpeg_422": (
        encapsulated(RGB, uid.JPEGBaseline8Bit, [JPEG], PhotometricInterpretation="YBR_FULL_422"),
        decode(JPEG).image,
    ),
    "jpeg_mislabelled_rgb": (encapsulated(RGB, uid.JPEGBaseline8Bit, [JPEG]), decode(JPEG).image),
    "jpeg_2000": (
        encapsulated(RGB, uid.JPEG2000Lossless, [J2K], PhotometricInterpretation="YBR_RCT"),
        COLOUR,
    ),
    "deflated": (in_syntax(uid.DeflatedExplicitVRLittleEndian), COLOUR),
    "implicit": (in_syntax(uid.ImplicitVRLittleEndian), COLOUR),
    "no_preamble": (dicom(RGB)[132:], COLOUR),
    "no_meta_implicit": (bare(True), COLOUR),
    "no_meta_explicit": (bare(False), COLOUR),
    "rgb_tagged_422": (dicom(RGB, PhotometricInterpretation="YBR_FULL_422"), COLOUR),
    "rgb_tagged_full": (dicom(RGB, PhotometricInterpretation="YBR_FULL"), COLOUR),
    "ybr_tagged_rgb": (dicom(COLOUR.convert("YCbCr")), COLOUR),
    "colour_with_one_sample": (dicom(RGB.astype(np.uint16), SamplesPerPixel=1), COLOUR),
    "grey_with_three_samples": (
        dicom(LEVELS, SamplesPerPixel=3, PhotometricInterpretation="RGB"),
        GREY,
    ),
    "jpeg_with_one_sample": (
        encapsulated(RGB[..., 0], uid.JPEGBaseline8Bit, [JPEG]),
        decode(JPEG).image,
    ),
    "jpeg_with_padding": (
        encapsulated(RGB, uid.JPEGBaseline8Bit, [JPEG + b"\xff" * 8]),
        decode(JPEG).image,
    ),
    "jpeg_2000_larger_than_declared": (encapsulated(RGB[:8], uid.JPEG2000, [J2K]), COLOUR),
    "decimal_commas": (
        dicom(LEVELS, WindowCenter="128.0", WindowWidth="256.0")
        .replace(b"128.0", b"128,0")
        .replace(b"256.0", b"256,0"),
        GREY,
    ),
    "window_of_another_depth": (dicom(LEVELS, WindowCenter=32768, WindowWidth=65536), GREY),
    "bytes_after_the_pixels": (dicom(LEVELS) + b"\x01\x02\x03", GREY),
}


@pytest.mark.parametrize("kind", TWINS)
def test_each_layout_gives_the_plain_twin(kind):
    data, twin = TWINS[kind]
    assert distance(decode(data).image, twin) < (2 if "jpeg" in kind or "ybr" in kind else 0.01)


@pytest.mark.parametrize("pixels", [RGB, LEVELS, deep(GREY, 12)], ids=["colour", "grey", "deep"])
@pytest.mark.parametrize(
    "command",
    [
        "dcmcjpeg +e1",
        "dcmcjpeg +el",
        "dcmcjpeg +ee +q 98",
        "dcmcjpeg +eb +q 98",
        "dcmcjpls",
        "dcmcrle",
        "dcmconv +tb",
        "dcmconv +td",
    ],
)
def test_dcmtk_encodings_give_the_plain_twin(tmp_path, command, pixels):
    (tmp_path / "in").write_bytes(dicom(pixels, bits=12 if pixels.itemsize == 2 else 8))
    tool(*command.split(), tmp_path / "in", tmp_path / "out")
    twin = COLOUR if pixels is RGB else GREY
    assert distance(decode((tmp_path / "out").read_bytes()).image, twin) < (
        2 if "+q" in command else 0.01
    )


@pytest.mark.parametrize("kind", ["--sec-capture", "--new-sc", "--vl-photo"])
def test_a_jpeg_wrapped_by_img2dcm_gives_the_same_findings(analyzer, tmp_path, kind):
    (tmp_path / "in").write_bytes(encoded(fundus(spot=(0.31, 0.69), side=1000), "JPEG"))
    tool("img2dcm", kind, "-k", "Laterality=R", tmp_path / "in", tmp_path / "out")
    wrapped = analyzer.analyze(tmp_path / "out")
    assert (wrapped.laterality, wrapped.diagnosis.label) == ("R", "amd")
    assert wrapped.findings == analyzer.analyze(tmp_path / "in").findings


def without_pixels():
    made = dataset(RGB, SOPClassUID=uid.EncapsulatedPDFStorage, EncapsulatedDocument=b"%PDF")
    del made.PixelData
    return saved(made)


FAULTS = {
    "cut_pixels": (dicom(RGB)[:-999], errors.DamagedImage),
    "cut_header": (dicom(RGB)[:500], errors.DamagedImage),
    "cut_jpeg": (encapsulated(RGB, uid.JPEGBaseline8Bit, [JPEG[:2000]]), errors.DamagedImage),
    "cut_j2k": (encapsulated(RGB, uid.JPEG2000, [J2K[:2000]]), errors.DamagedImage),
    "scrambled_j2k": (encapsulated(RGB, uid.JPEG2000, [J2K[::-1]]), errors.DamagedImage),
    "two_in_one_fragment": (
        encapsulated(RGB, uid.JPEGBaseline8Bit, [JPEG * 2]),
        errors.DamagedImage,
    ),
    "half_a_further_frame": (
        dicom(LEVELS, PixelData=LEVELS.tobytes() + LEVELS[:64].tobytes()),
        errors.DamagedImage,
    ),
    "missing_frames": (dicom(LEVELS, NumberOfFrames=3), errors.DamagedImage),
    "video": (encapsulated(RGB, uid.MPEG2MPML, [JPEG]), errors.UnsupportedEncoding),
    "huge": (dicom(RGB, Rows=60000, Columns=60000), errors.ImageTooLarge),
    "pdf": (without_pixels(), errors.NoPixels),
    "our_own": (dicom(RGB, Manufacturer="Maculens"), errors.OwnResult),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_faulty_file_names_its_cause(analyzer, kind):
    data, error = FAULTS[kind]
    with pytest.raises(error):
        analyzer.analyze(data)


def test_a_stream_is_limited_by_its_own_size():
    with pytest.raises(errors.ImageTooLarge):
        open_source(TWINS["jpeg_2000_larger_than_declared"][0], Limits(image_pixels=2000))


@pytest.mark.parametrize("declared", [None, 1, 5])
@pytest.mark.parametrize("compressed", [False, True])
def test_frames_beyond_those_declared_are_read(analyzer, declared, compressed):
    stack = volume("." * 10 + "xx")
    made = dataset(stack, NumberOfFrames=declared)
    if compressed:
        made.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
        made.PixelData = encapsulate([*map(imagecodecs.jpegls_encode, stack)], has_bot=False)
    analysis = analyzer.analyze(saved(made))
    assert (len(analysis.frames), analysis.deciding_frames) == (12, [11, 12])


def test_a_very_dark_photograph_in_16_bits_stays_dark(analyzer):
    analysis = analyzer.analyze(dicom(deep(COLOUR, 16) // 20))
    assert (analysis.status, analysis.cause) == ("ungradable", "dark")
    assert "Bits Stored" in analysis.detail


def nested(depth, items=1):
    """Built from bytes, with defined lengths, which pydicom does not parse until it must."""
    tag, body = struct.pack("<HH2sH", 0x0010, 0x0024, b"SQ", 0), b""
    for _ in range(depth):
        content = (b"\xfe\xff\x00\xe0" + struct.pack("<I", len(body)) + body) * items
        body = tag + struct.pack("<I", len(content)) + content
    file, study = dicom(RGB), b"\x20\x00\x0d\x00UI"
    return file.replace(study, body + study, 1)


@pytest.mark.parametrize(("depth", "items", "words"), [(300, 1, "nested"), (1, 600_000, "items")])
def test_a_header_past_its_limits_is_refused(analyzer, depth, items, words):
    assert analyzer.analyze(nested(8)).status == "ok"
    with pytest.raises(errors.UploadTooLarge, match=words):
        analyzer.analyze(nested(depth, items))


@pytest.mark.parametrize("mode", [config.WARN, config.RAISE])
def test_the_programs_pydicom_settings_are_neither_changed_nor_tripped(
    client, monkeypatch, caplog, mode
):
    odd = dicom(RGB, PatientID="P-4711" * 20, SOPInstanceUID="1.02.x", PatientBirthDate="x")
    caplog.clear()
    monkeypatch.setattr(config.settings, "reading_validation_mode", mode)
    monkeypatch.setattr(config.settings, "writing_validation_mode", mode)
    reply = client.post("/v1/analyze", content=odd, headers={"accept": "application/dicom"})
    assert (reply.status_code, config.settings.reading_validation_mode) == (200, mode)
    assert "pydicom" not in caplog.text


def test_a_deflated_file_is_limited_by_its_inflated_size():
    data = TWINS["deflated"][0]
    with pytest.raises(errors.UploadTooLarge):
        open_source(data, Limits(image_bytes=len(data) + 1))


@pytest.mark.parametrize(
    ("pixels", "elements", "reason"),
    [
        (RGB, {"ImageType": ["ORIGINAL", "PRIMARY", "", "FA"]}, "fluorescein"),
        (RGB, {"ImageType": ["DERIVED", "PRIMARY", "MONTAGE"]}, "montage"),
        (RGB, {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.77.1.5.5"}, "Wide Field"),
        (RGB, {"AcquisitionDeviceTypeCodeSequence": item(CodeValue="397247004")}, "slit lamp"),
        (LEVELS, {"AnatomicRegionSequence": item(CodeValue="T-AA200")}, "cornea"),
        (LEVELS, {"SOPClassUID": uid.OphthalmicPhotography8BitImageStorage}, "not a colour"),
        (np.stack([RGB, RGB]), {}, "more than one picture"),
        (RGB, {"ImageType": ["ORIGINAL", "PRIMARY", "", "INFRARED"]}, "infrared"),
        (RGB, {"ImageType": ["ORIGINAL", "PRIMARY", "", "AUTOFLUORESCENCE"]}, "autofluorescence"),
        (RGB, {"HorizontalFieldOfView": 133}, "wide-field"),
        (RGB, {"SamplesPerPixelUsed": 2}, "two colours"),
        (LEVELS, {"AnatomicRegionSequence": item(CodeValue="81016008")}, "optic disc"),
        (LEVELS, {"AcquisitionDeviceTypeCodeSequence": item(CodeValue="111945")}, "corneal"),
        (LEVELS, {"AcquisitionDeviceTypeCodeSequence": item(CodeValue="111626")}, "Scheimpflug"),
    ],
)
def test_other_kinds_of_eye_image_are_unsupported(analyzer, pixels, elements, reason):
    analysis = analyzer.analyze(dicom(pixels, **elements))
    assert (analysis.status, analysis.diagnosis) == ("unsupported", None)
    assert reason in analysis.detail


@pytest.mark.parametrize(
    ("elements", "laterality"),
    [
        ({}, None),
        ({"Laterality": "R"}, "R"),
        ({"ImageLaterality": "L", "Laterality": "R"}, "L"),
        ({"ImageLaterality": "B", "Laterality": "R"}, None),
        (
            {
                "SharedFunctionalGroupsSequence": item(
                    FrameAnatomySequence=item(FrameLaterality="L")
                )
            },
            "L",
        ),
    ],
)
def test_laterality_comes_from_the_tags(analyzer, elements, laterality):
    assert analyzer.analyze(dicom(RGB, **elements)).laterality == laterality


def test_a_laterality_that_contradicts_the_tag_is_refused(analyzer):
    with pytest.raises(errors.InvalidOption, match="not the one in the file's tags"):
        analyzer.analyze(dicom(RGB, ImageLaterality="L"), laterality="R")


@given(
    st.sampled_from([data for data, _ in TWINS.values()]),
    st.lists(st.tuples(st.integers(132, 900), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_a_mutated_file_is_read_or_refused(analyzer, data, changes):
    mutated = bytearray(data)
    for at, value in changes:
        mutated[at] = value
    with contextlib.suppress(errors.RequestError):
        analysis = analyzer.analyze(bytes(mutated))
        assert (analysis.status == "ok") == (analysis.diagnosis is not None)
