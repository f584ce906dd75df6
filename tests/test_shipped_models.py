"""The models in models/, on scikit-image's CC0 photograph and on the real images in ../shared."""

import functools
import runpy
import shutil

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from pydicom import uid

from dicoms import dicom, encapsulated
from generated import deep, encoded, in_rainbow, tiff
from maculens.bundle.folders import write_manifest
from maculens.datasets.cases import in_split
from maculens.datasets.labels import read_cases
from maculens.datasets.truth import eye_groups
from maculens.errors import RequestError
from maculens.imaging.decoding import open_source
from maculens.validation.statistics import auc

RETINA = Image.fromarray(skimage.data.retina())


def probabilities(analysis):
    assert analysis.status == "ok"
    return {name: finding.probability for name, finding in analysis.findings.items()}


def cases_of(shipped, shared, modality, source):
    vocabulary = shipped.bundles[modality].manifest.vocabulary
    cases = read_cases(shared / "data" / modality / "labels.csv", vocabulary)
    return [case for case in in_split(cases, "test") if case.source == source]


def test_a_healthy_eye_from_another_camera_is_normal(shipped):
    analysis = shipped.analyze(encoded(RETINA, "JPEG", quality=95), explain=True)
    assert (analysis.modality, analysis.diagnosis.label) == ("fundus", "normal")
    assert analysis.explanation.box == analysis.classes["amd"].map.box
    assert any(f.interval[1] - f.interval[0] > 0.01 for f in analysis.findings.values())


def test_each_bundle_is_small_and_has_its_card(repository):
    for name in ("fundus", "oct"):
        folder = repository / "models" / name
        assert sum(path.stat().st_size for path in folder.iterdir()) < 25e6
        assert "Not a medical device" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda image: Image.merge("RGB", image.split()[::-1]), "unsupported"),
        (lambda image: image.convert("L"), "unsupported"),
        (ImageOps.invert, "unsupported"),
        (
            lambda image: ImageOps.expand(image.crop((0, 0, 705, 1411)), (0, 0, 706, 0)),
            "ungradable",
        ),
        (lambda _: Image.fromarray(skimage.data.coffee()), "unsupported"),
        (lambda image: ImageEnhance.Brightness(image).enhance(0.05), "ungradable"),
        (lambda image: image.filter(ImageFilter.GaussianBlur(30)), "ungradable"),
    ],
    ids=["red_and_blue_swapped", "grey", "negative", "half_black", "coffee", "dark", "blurred"],
)
def test_a_spoiled_photograph_gets_no_diagnosis(shipped, spoil, status):
    assert shipped.analyze(encoded(spoil(RETINA), "JPEG")).status == status


def test_no_unsupported_sample_gets_a_diagnosis(shipped, shared):
    paths = sorted((shared / "samples" / "unsupported").iterdir())
    assert len(paths) > 20
    assert [path.name for path in paths if shipped.analyze(path).status != "unsupported"] == []


def test_most_unreadable_photographs_get_no_diagnosis(shipped, shared):
    analyses = [*map(shipped.analyze, (shared / "samples" / "ungradable").iterdir())]
    assert np.mean([analysis.status == "ungradable" for analysis in analyses]) >= 0.75


def test_each_dicom_sample_decodes_and_gets_no_diagnosis(shipped, shared):
    refused = {}
    for path in (shared / "samples" / "dicom").iterdir():
        try:
            source = open_source(path.read_bytes())
            assert len(list(source.frames())) == source.count
            assert shipped.analyze(path).diagnosis is None, path.name
        except RequestError as error:
            refused[path.name] = error.code
    assert refused == {"rtplan.dcm": "no_pixels", "test-SR.dcm": "no_pixels"}


def test_the_floors_hold_through_http(shipped, shared, make_client, repository, tmp_path):
    # The quality check refuses some of ODIR on purpose, and the floor is for all of it.
    lenient = shutil.copytree(repository / "models" / "fundus", tmp_path / "fundus")
    manifest = shipped.bundles["fundus"].manifest
    checks = [
        check.model_copy(update={"limit": 99.0}) if check.status == "ungradable" else check
        for check in manifest.gate
    ]
    write_manifest(lenient, manifest.model_copy(update={"gate": tuple(checks)}))
    client = make_client(models=f"{lenient},oct")

    def classes(case):
        return client.post("/v1/analyze?maps=none", content=case.image.read_bytes()).json()[
            "classes"
        ]

    odir = [c for c in cases_of(shipped, shared, "fundus", "odir") if not np.isnan(c.labels[0])]
    truth = np.array([case.labels[0] == 1 for case in odir])
    scores = [classes(c).get("amd", {"probability": 1 - c.labels[0]})["probability"] for c in odir]
    assert auc(truth, np.array(scores)) >= 0.92
    octid = cases_of(shipped, shared, "oct", "octid")
    right = [[f["present"] for f in classes(c).values()] == list(c.labels[:7] == 1) for c in octid]
    assert np.mean(right) >= 0.92


@pytest.fixture(scope="module")
def shares_cleared(shipped, shared):
    """Of a source's healthy test eyes, and of its diseased ones."""

    @functools.cache
    def measure(modality, source):
        cases = cases_of(shipped, shared, modality, source)
        referred = [shipped.analyze(case.image, maps="none").referral.required for case in cases]
        groups = eye_groups(cases, shipped.bundles[modality].manifest.vocabulary)
        return [1 - np.array(referred)[groups[name]].mean() for name in ("normal", "disease")]

    return measure


def unmet(*row):
    return pytest.param(*row, marks=pytest.mark.xfail(strict=True, reason="it misses more"))


@pytest.mark.parametrize(
    ("modality", "source", "least_healthy", "most_diseased"),
    [
        # What the models reach, which no later one may fall below.
        ("fundus", "odir", 0.73, 0.125),
        ("fundus", "idrid", 0.78, 0.085),
        ("oct", "octid", 0.95, 0.015),
        ("oct", "kermany", 0.98, 0.01),
        # What they should reach.
        unmet("fundus", "odir", 0.7, 0.08),
        unmet("fundus", "idrid", 0.8, 0.03),
    ],
)
def test_healthy_eyes_are_cleared_and_diseased_ones_are_not(
    shares_cleared, modality, source, least_healthy, most_diseased
):
    healthy, diseased = shares_cleared(modality, source)
    assert healthy >= least_healthy
    assert diseased <= most_diseased


@pytest.mark.parametrize(
    ("quirk", "name", "cause"),
    [
        ("white_surround", "idrid_seg_55.jpg", None),
        ("grey_surround", "odir_102_left.jpg", None),
        ("local_colour_removed", "odir_102_left.jpg", "filtered"),
        ("rgb_still_tagged_ybr_422", "odir_102_left.jpg", None),
        ("exif_block_that_is_not_exif", "odir_102_left.jpg", None),
        ("bytes_after_the_jpeg_frame", "odir_102_left.jpg", None),
        ("colour_with_one_sample_declared", "odir_102_left.jpg", None),
        ("volume_without_frame_count", "octid_mh1.jpeg", None),
        ("linear_reflectance", "octid_mh1.jpeg", "linear"),
        ("float_with_no_data_marks", "octid_mh1.jpeg", None),
        ("black_on_white", "octid_mh1.jpeg", None),
        ("window_with_decimal_commas", "octid_mh1.jpeg", None),
    ],
)
def test_a_quirky_file_gives_its_clean_twins_answer_or_its_true_cause(
    shipped, shared, quirk, name, cause
):
    make = runpy.run_path(str(shared / "samples" / "quirks.py"))[quirk]
    with Image.open(shared / "samples" / "full_size" / name) as image:
        clean = image.convert("L" if "oct" in name else "RGB")
    twin, quirky = shipped.analyze(encoded(clean, "BMP")), shipped.analyze(make(clean))
    assert quirky.cause == cause
    if not cause:
        assert quirky.diagnosis.label == twin.diagnosis.label
        assert quirky.referral.required == twin.referral.required


@pytest.mark.parametrize("name", ["idrid_seg_55.jpg", "odir_102_left.jpg", "octid_mh1.jpeg"])
def test_another_encoding_gives_the_same_probabilities(shipped, shared, name):
    path = shared / "samples" / "full_size" / name
    with Image.open(path) as image:
        image.load()
    pixels, j2k = np.asarray(image), encoded(image, "JPEG2000", no_jp2=True)
    twins = [
        encoded(image.convert("RGBA"), compress_level=1),
        tiff(deep(image, 12)),
        dicom(pixels, SOPClassUID=uid.SecondaryCaptureImageStorage),
        encapsulated(
            pixels, uid.JPEG2000Lossless, [j2k], SOPClassUID=uid.SecondaryCaptureImageStorage
        ),
    ]
    expected = probabilities(shipped.analyze(path))
    for twin in twins:
        assert probabilities(shipped.analyze(twin)) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", ["idrid_seg_55.jpg", "odir_102_left.jpg", "octid_mh1.jpeg"])
def test_size_and_margin_change_no_decision(shipped, shared, name):
    with Image.open(shared / "samples" / "full_size" / name) as image:
        versions = [ImageOps.contain(image, (side, side)) for side in (600, 1200, 4000)]
    versions.append(ImageOps.expand(versions[1], 700))
    analyses = [shipped.analyze(encoded(version, "JPEG", quality=95)) for version in versions]
    assert len({(a.diagnosis.label, a.referral.required) for a in analyses}) == 1


def test_the_furniture_of_an_oct_export_changes_no_diagnosis(shipped, shared):
    with Image.open(shared / "samples" / "full_size" / "octid_mh1.jpeg") as image:
        scan = image.convert("L")
    barred = scan.copy()
    ImageDraw.Draw(barred).line([(640, 400), (640, 470), (720, 470)], 255, 4)
    beside = ImageOps.expand(scan, (scan.height, 0, 0, 0))
    beside.paste(RETINA.convert("L").resize((scan.height, scan.height)))
    for export in (
        scan.rotate(5, Image.Resampling.BILINEAR, fillcolor=255),
        barred,
        beside,
        in_rainbow(scan),
        ImageOps.invert(scan),
    ):
        assert shipped.analyze(encoded(export)).diagnosis.label == "macular_hole"


def test_a_shadow_on_the_macula_stops_clearing_but_hides_no_disease(shipped, shared):
    def shadowed(image):
        y, x = np.ogrid[-1 : 1 : image.height * 1j, -1 : 1 : image.width * 1j]
        light = 1 - 0.7 * np.exp(-(((x**2 + y**2) / 0.12) ** 2))
        return encoded(Image.fromarray((np.asarray(image) * light[..., None]).astype(np.uint8)))

    with Image.open(shared / "samples" / "full_size" / "idrid_seg_55.jpg") as sick:
        assert shipped.analyze(shadowed(sick.reduce(4))).diagnosis.label == "dr"
    assert shipped.analyze(shadowed(RETINA)).referral.required
    unreadable = (shared / "samples" / "ungradable").iterdir()
    assert [path.name for path in unreadable if not shipped.analyze(path).referral.required] == []


def test_a_florid_disease_is_not_taken_for_a_foreign_picture(shipped, shared):
    photographs = (shared / "samples" / "full_size").glob("*.jpg")
    assert "unsupported" not in {shipped.analyze(path, maps="none").status for path in photographs}


@pytest.mark.parametrize("name", ["odir_651_left", "odir_847_right"], ids=["bleed", "scars"])
def test_a_gross_lesion_that_no_class_claims_is_not_cleared(shipped, shared, name):
    analysis = shipped.analyze(shared / "data" / "fundus" / "images" / f"{name}.jpg")
    assert analysis.classes["abnormal"].refer


def test_a_verdict_names_each_urgent_disease_of_an_eye(shipped, shared, make_client):
    names = ("idrid_seg_55.jpg", "octid_mh1.jpeg")
    files = [("right", (shared / "samples" / "full_size" / name).read_bytes()) for name in names]
    study = make_client(models="fundus,oct").post("/v1/analyze/study", files=files).json()
    words = study["referral"]["sentence"].lower()
    assert ("macular hole" in words, "diabetic retinopathy" in words) == (True, True)
