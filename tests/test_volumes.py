import tracemalloc

import pytest

from dicoms import both_eyes, dicom
from generated import tiff, volume


@pytest.mark.parametrize(
    ("slices", "label", "reasons"),
    [
        ("............", "normal", []),
        ("......x.....", "amd", ["uncertain"]),
        ("...x.....x..", "amd", ["uncertain"]),
        ("x..........x", "amd", ["uncertain"]),
        (".x...x...x..", "amd", ["disease"]),
        ("x.x.x.x.x.x.", "amd", ["disease"]),
        ("__....x.....", "amd", ["uncertain", "ungradable"]),
        ("___________.", None, ["ungradable"]),
        (".....xx.....", "amd", ["disease"]),
        ("..........xx", "amd", ["disease"]),
        (".....x_x....", "amd", ["disease"]),
        ("..x..", "amd", ["disease"]),
        ("....._......", "normal", []),
        (".....__.....", None, ["ungradable"]),
        ("._.._.._.._.", None, ["ungradable"]),
        ("___..xx.....", "amd", ["disease", "ungradable"]),
        ("____________", None, ["ungradable"]),
    ],
)
def test_the_answer_for_the_eye(analyzer, slices, label, reasons):
    analysis = analyzer.analyze(dicom(volume(slices)))
    assert (analysis.diagnosis and analysis.diagnosis.label, analysis.referral.reasons) == (
        label,
        reasons,
    )
    assert analysis.scope == "volume"


def test_each_frame_is_reported_and_the_maps_name_theirs(analyzer):
    analysis = analyzer.analyze(dicom(volume("_x....xx....")), maps="overlay")
    answers = [
        frame.diagnosis.label if frame.diagnosis else frame.cause for frame in analysis.frames
    ]
    assert answers[:3] == ["dark", "amd", "normal"]
    assert [frame.frame for frame in analysis.frames] == list(range(1, 13))
    assert analysis.deciding_frames == [7, 8]
    cnv = analysis.lesions["cnv"].map
    assert (cnv.frame in (7, 8), cnv.peak, analysis.referral.priority) == (True, (20, 28), "urgent")


def test_a_lone_slice_is_named_and_is_never_urgent(analyzer):
    analysis = analyzer.analyze(dicom(volume("...x.....x..")))
    assert (analysis.referral.action, analysis.referral.priority) == ("review", "undetermined")
    assert (analysis.deciding_frames, analysis.diagnosis.uncertain) == ([4, 10], True)
    assert analysis.referral.sentence.endswith("It shows on B-scans 4, 10 only.")
    assert not analysis.classes["normal"].present


def test_frames_of_both_eyes_name_no_one_eye(analyzer):
    analysis = analyzer.analyze(both_eyes("...", ".x."))
    assert (analysis.laterality, analysis.referral.required) == (None, True)
    assert "".join(frame.laterality for frame in analysis.frames) == "LLLRRR"


def test_tiff_and_dicom_volumes_agree(analyzer):
    stack = volume(".....xx.....")
    from_tiff, from_dicom = (
        analyzer.analyze(data, maps="overlay") for data in (tiff(stack), dicom(stack))
    )
    assert (from_tiff.frames, from_tiff.findings) == (from_dicom.frames, from_dicom.findings)


def test_frames_are_streamed(analyzer):
    data = dicom(volume("." * 100).repeat(8, 1).repeat(8, 2))
    tracemalloc.start()
    analyzer.analyze(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(data) / 4


def test_a_volume_may_be_larger_than_a_picture(make_client):
    client = make_client(max_upload_mb=0.01)
    stack = volume("." * 40)
    assert client.post("/v1/analyze", files={"file": dicom(stack)}).json()["scope"] == "volume"
    assert client.post("/v1/analyze", content=dicom(stack.reshape(-1, 64))).status_code == 413
