import json
from importlib import metadata

import numpy as np
import onnxruntime
import pytest

from generated import encoded, fundus
from handmade import FUNDUS, write_bundle
from maculens import Analyzer
from maculens.bundle.manifest import Sampling
from maculens.bundle.runtime import usable_cores
from maculens.bundle.sampling import dropout_masks
from maculens.documents.maps import read_levels
from maculens.errors import BundleError, DeviceError

SPOTTED = encoded(fundus(spot=(0.31, 0.69)))
DEEP = [
    {"input": "early", "shape": [16, 8, 8], "rate": 0.2},
    {"input": "late", "shape": [16, 1, 1], "rate": 0.3},
]


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / "trunk.onnx").write_bytes(b"x"), "trunk.onnx does not match"),
        (lambda folder: (folder / "head.onnx").unlink(), "head.onnx"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "Invalid JSON"),
        (lambda folder: edit_manifest(folder, format=99), "format"),
        (lambda folder: edit_manifest(folder, thresholds={}), "thresholds"),
        (lambda folder: edit_manifest(folder, maps=["amd"]), "maps"),
    ],
)
def test_a_damaged_bundle_is_named_with_the_reason(tmp_path, damage, reason):
    write_bundle(tmp_path / "sound", "oct")
    damage(write_bundle(tmp_path / "broken"))
    with pytest.raises(BundleError, match=f"broken cannot be served: .*{reason}"):
        Analyzer(tmp_path)


def test_dropout_that_does_nothing_is_refused(tmp_path):
    with pytest.raises(BundleError, match="passes do not differ"):
        Analyzer(write_bundle(tmp_path / "b", dropout_node=True))


def test_weights_that_give_nan_are_refused(tmp_path):
    with pytest.raises(BundleError, match="not a number"):
        Analyzer(write_bundle(tmp_path / "b", weights=([np.nan] * 4, [0] * 4)))


def test_two_bundles_cannot_share_a_name(tmp_path):
    write_bundle(tmp_path / "a")
    write_bundle(tmp_path / "b")
    with pytest.raises(BundleError, match="named fundus"):
        Analyzer(tmp_path)


def test_a_bundle_without_dropout_reports_one_pass(tmp_path):
    analysis = Analyzer(write_bundle(tmp_path / "b", sampling={"passes": 1})).analyze(
        SPOTTED, passes=50
    )
    amd = analysis.classes["amd"]
    assert (analysis.passes, amd.interval) == (1, (amd.probability, amd.probability))


def test_a_bundle_may_have_no_lesions_or_maps(tmp_path):
    vocabulary = {"exclusive": False, "classes": {"dr": FUNDUS["classes"]["dr"]}, "lesions": {}}
    folder = write_bundle(tmp_path / "b", vocabulary=vocabulary)
    analysis = Analyzer(folder).analyze(SPOTTED)
    assert (analysis.diagnosis.label, analysis.lesions) == ("dr", {})


def test_dropout_at_several_depths_gives_one_answer_whatever_the_chunk(tmp_path):
    whole, chunked = (
        Analyzer(
            write_bundle(
                tmp_path / str(chunk), sampling={"passes": 50, "chunk": chunk, "dropout": DEEP}
            )
        ).analyze(SPOTTED, passes=75)
        for chunk in (100, 7)
    )
    assert whole.findings == chunked.findings
    low, high = whole.classes["amd"].interval
    assert high - low > 0.01


def test_masks_drop_the_stated_share_and_keep_the_mean():
    masks = dropout_masks(Sampling(passes=100, dropout=DEEP), 0, 100)["early"]
    assert (masks == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert masks.mean() == pytest.approx(1, abs=0.01)


def test_the_hash_covers_the_thresholds(tmp_path):
    folder = write_bundle(tmp_path / "b")
    before = Analyzer(folder).analyze(SPOTTED).model.sha256
    edit_manifest(folder, thresholds={name: {} for name in ("amd", "dr", "abnormal", "drusen")})
    assert Analyzer(folder).analyze(SPOTTED).model.sha256 != before


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_stored_bundle_gives_its_stored_answer(repository, format):
    folder = repository / "tests" / "stored" / f"format_{format}"
    analysis = Analyzer(folder).analyze(folder / "picture.png")
    expected = json.loads((folder / "answer.json").read_text())
    assert analysis.findings.keys() == expected.keys()
    for name, finding in analysis.findings.items():
        assert [finding.probability, *finding.interval] == pytest.approx(expected[name], abs=2e-4)


def test_a_stored_bundle_explains_from_its_trunks_outputs(repository):
    folder = repository / "tests" / "stored" / "format_3"
    analysis = Analyzer(folder).analyze(folder / "picture.png", explain=True)
    heat, cells = map(read_levels, (analysis.explanation, analysis.classes["amd"].map))
    assert (heat.size, np.argmax(heat)) == ((8, 8), np.argmax(cells))


def test_cuda_on_the_cpu_build_stops(models, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="CPU build"):
        Analyzer(models, device="cuda")


def test_cuda_that_is_listed_but_does_not_start_is_never_claimed(models, monkeypatch):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda graph, options, _: real(graph, options, ["CPUExecutionProvider"]),
    )
    assert Analyzer(models).bundles["oct"].device == "cpu"
    with pytest.raises(DeviceError, match="no working card"):
        Analyzer(models, device="cuda")


@pytest.mark.parametrize(("found", "message"), [([], "is missing"), ([object()], "both installed")])
def test_neither_or_both_runtimes_stop(models, monkeypatch, found, message):
    monkeypatch.setattr(metadata, "distributions", lambda name: found)
    with pytest.raises(DeviceError, match=message):
        Analyzer(models)


def test_threads_follow_the_container_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path / "cpu.max") == 1
