"""The clearing rule for eyes and patients, row by row and as a property."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from dicoms import STUDY, both_eyes, dataset, dicom, item, saved
from generated import b_scan, encoded, fundus, volume
from maculens import Analyzer
from maculens.visits import Visits

SICK, WELL = np.asarray(fundus(spot=(0.31, 0.69))), np.asarray(fundus())
DISC = {"RelativeImagePositionCodeSequence": item(CodeValue="111901")}


def without_pixels(**elements):
    made = dataset(WELL, **elements)
    del made.PixelData
    return saved(made)


KINDS = {
    "well": lambda **e: dicom(WELL, **e),
    "sick": lambda **e: dicom(SICK, **e),
    "dark": lambda **e: dicom(WELL // 8, **e),
    "foreign": lambda **e: dicom(np.where(WELL > 0, np.uint8([255, 240, 230]), WELL), **e),
    "disc": lambda **e: dicom(WELL, **DISC, **e),
    "scan": lambda **e: dicom(b_scan(), **e),
    "volume": lambda **e: dicom(volume("." * 12), **e),
    "blank_volume": lambda **e: dicom(volume("_" * 12), **e),
    "two_frames": lambda **e: dicom(np.stack([WELL, WELL]), **e),
    "no_pixels": without_pixels,
    "cut": lambda **e: dicom(WELL, **e)[:-999],
    "unknown_class": lambda **e: dicom(WELL, SOPClassUID="1.2.3.4", **e),
    "wide": lambda **e: dicom(WELL, HorizontalFieldOfView=200, **e),
    "outer": lambda **e: dicom(WELL, AnatomicRegionSequence=item(CodeValue="80243003"), **e),
    "pdf": lambda **e: without_pixels(SOPClassUID=uid.EncapsulatedPDFStorage, **e),
    "other_patient": lambda **e: dicom(WELL, PatientID="P-0815", **e),
}
FILES = {
    f"{k}:{side}": make(ImageLaterality=side)
    for k, make in KINDS.items()
    for side in ("L", "R", "")
}


def study_of(analyzer, files, expected="LR"):
    visits = Visits(analyzer)
    return visits.read([visits.file(FILES.get(file, file)) for file in files], [*expected]).study


@pytest.mark.parametrize(
    ("images", "action", "reasons", "left"),
    [
        ("well:L", "none", [], "ok"),
        ("dark:L well:L", "none", [], "ok"),
        ("no_pixels:L well:L", "none", [], "ok"),
        ("volume:L wide:L outer:L pdf: well:", "none", [], "ok"),
        ("disc:L well:L", "none", [], "ok"),
        ("well:L sick:L", "refer", ["disease"], "ok"),
        ("well:L sick:", "refer", ["disease"], "ok"),
        ("", "retake", ["incomplete"], "not_imaged"),
        ("well:", "retake", ["incomplete"], "not_imaged"),
        ("outer:L", "retake", ["incomplete"], "not_imaged"),
        ("wide:L", "retake", ["incomplete"], "ungradable"),
        ("disc:L", "retake", ["incomplete"], "ok"),
        ("dark:L", "retake", ["ungradable"], "ungradable"),
        ("foreign:L", "retake", ["unsupported"], "ungradable"),
        ("no_pixels:L", "retake", ["ungradable"], "ungradable"),
        ("two_frames:L well:L", "retake", ["unsupported"], "ok"),
        ("unknown_class:L well:L", "retake", ["unsupported"], "ok"),
        ("cut:L well:L", "retake", ["ungradable"], "ok"),
        ("dark: well:L", "retake", ["ungradable"], "ok"),
        ("dark:L disc:L", "retake", ["ungradable"], "ok"),
        ("dark:L volume:L", "retake", ["ungradable"], "ok"),
        ("blank_volume:L scan:L well:L", "retake", ["ungradable"], "ok"),
        ("blank_volume:L volume:L", "none", [], "ok"),
        ("other_patient:L", "retake", ["incomplete"], "ok"),
    ],
)
def test_a_patient_with_a_healthy_right_eye(analyzer, images, action, reasons, left):
    study = study_of(analyzer, ["well:R", *images.split()])
    assert (study.referral.action, study.referral.reasons) == (action, reasons)
    assert (study.eyes["L"].status, study.eyes["R"].referral.action) == (left, "none")


def test_one_eye_is_enough_only_where_one_is_expected(analyzer):
    assert study_of(analyzer, ["well:R"], "R").referral.action == "none"
    assert study_of(analyzer, ["well:R", "sick:L"], "R").referral.action == "refer"
    assert study_of(analyzer, ["well:R"]).referral.sentence == (
        "Left eye: no image was sent. Right eye: none of the assessed findings."
    )


def test_a_volume_whose_model_is_not_loaded_clears_nobody(models):
    study = study_of(Analyzer(models / "fundus"), ["well:L", "well:R", "volume:L"])
    assert (study.referral.action, study.instances[2].outcome) == ("retake", "unread")
    assert "no model here reads" in study.unread[0]


@pytest.mark.parametrize(
    ("parts", "reasons"),
    [
        ([*"___________."], ["ungradable"]),
        ([".........x", "x.........", ".........."], ["disease"]),
        ([*"............"], []),
    ],
)
def test_the_parts_of_a_volume_are_put_together(analyzer, parts, reasons):
    tags = {"SeriesInstanceUID": f"{STUDY}.9", "ImageLaterality": "L"}
    files = [
        dicom(volume(part).squeeze(), InstanceNumber=n, **tags) for n, part in enumerate(parts, 1)
    ]
    study = study_of(analyzer, files[::-1], "L")
    assert study.referral.reasons == reasons
    assert [instance.part_of for instance in study.instances] == [len(parts) - 1] * (
        len(parts) - 1
    ) + [None]
    assert len(study.instances[-1].result.frames) == sum(map(len, parts))


def test_one_file_with_both_eyes_answers_for_each(analyzer):
    eyes = study_of(analyzer, [both_eyes("...", ".x.")]).eyes
    assert [eyes[side].referral.action for side in "LR"] == ["none", "urgent"]


@given(st.lists(st.sampled_from([*FILES, *["well:L", "well:R"] * 20]), max_size=5), st.data())
def test_clearing_needs_evidence_and_no_order(analyzer, names, data):
    study = study_of(analyzer, names)
    if not study.referral.required:
        for side in "LR":
            assert {f"{kind}:{side}" for kind in ("well", "scan", "volume", "other_patient")} & set(
                names
            )
    assert study_of(analyzer, data.draw(st.permutations(names))).referral == study.referral
    added = data.draw(st.sampled_from([name for name in FILES if name.startswith(("sick", "cut"))]))
    assert study_of(analyzer, [*names, added]).referral.required


def test_the_study_route_takes_each_eye_and_the_patient(client):
    files = [
        ("right", ("r.png", encoded(fundus()))),
        ("left", ("l.png", encoded(fundus(spot=(0.31, 0.69))))),
    ]
    about = {"patient_id": "7", "patient_name": "Ada", "date": "2026-01-31"}
    study = client.post("/v1/analyze/study", files=files, data=about).json()
    assert [(i["file"], i["laterality"]) for i in study["instances"]] == [
        ("r.png", "R"),
        ("l.png", "L"),
    ]
    assert (study["referral"]["action"], study["patient"]["id"], study["date"]) == (
        "refer",
        "7",
        "2026-01-31",
    )
    for request in ({"params": {"eyes": "R"}}, {"data": {"eyes": "R"}}):
        one = client.post("/v1/analyze/study", files=files[:1], **request).json()
        assert (one["referral"]["action"], one["eyes"]["L"]["referral"]) == ("none", None)


@pytest.mark.parametrize(
    ("fields", "about"), [(("right", "left"), {}), (("left", "right"), {"patient_id": "another"})]
)
def test_a_form_that_contradicts_the_tags_clears_nobody(client, fields, about):
    files = list(zip(fields, (FILES["well:L"], FILES["well:R"]), strict=True))
    assert client.post("/v1/analyze/study", files=files, data=about).json()["referral"]["required"]
