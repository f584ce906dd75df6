from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from generated import volume
from handmade import CHECKS, manifest_of
from maculens.analysis.decisions import decide_findings, refer
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import to_probabilities
from maculens.validation import statistics
from maculens.validation.calibration import calibrate
from maculens.validation.observations import Observations
from maculens.validation.report import evaluate_bundle
from maculens.validation.thresholds import Policy


def overconfident(modality, count=3000):
    """A model whose logits are three times what they should be."""
    rng = np.random.default_rng(0)
    honest = rng.normal(-1.5, 2.5, (count, 4))
    labels = (rng.random(honest.shape) < expit(honest)) * 1.0
    if modality == "oct":
        labels[:, :3] = np.eye(3)[(honest[:, :3] + rng.gumbel(size=(count, 3))).argmax(1)]
    return Manifest(**manifest_of(modality)), Observations(
        labels, 3 * honest[:, None], np.full((count, len(CHECKS)), -99), np.ones(count)
    )


def answers(manifest, seen):
    return [decide_findings(p, manifest, passes=1) for p in to_probabilities(seen.logits, manifest)]


@pytest.mark.parametrize("modality", ["fundus", "oct"])
def test_calibration_undoes_overconfidence(modality):
    fitted = calibrate(*overconfident(modality), Policy())
    assert [t.scale for t in fitted.thresholds.values()] == pytest.approx([1 / 3] * 4, abs=0.04)


@pytest.mark.parametrize("modality", ["fundus", "oct"])
def test_the_risk_rule_clears_as_many_as_the_risk_allows(modality):
    manifest, seen = overconfident(modality)
    fitted = calibrate(manifest, seen, Policy(disease_cleared=0.003, confidence=0.5))
    cleared = np.array([not refer(f, fitted.vocabulary).required for f in answers(fitted, seen)])
    missed = cleared[seen.labels[:, :2].any(1)]
    assert 0.001 < missed.mean() <= 0.003
    assert fitted.calibration["cleared"]["disease"]["count"] == pytest.approx(missed.sum(), abs=1)


def test_too_few_cases_for_the_risk_are_recorded():
    fitted = calibrate(*overconfident("fundus", 40), Policy())
    assert not fitted.calibration["cleared"]["disease"]["enough_cases"]
    assert "it takes 99" in " ".join(fitted.calibration["cautions"])


@pytest.mark.parametrize("modality", ["fundus", "oct"])
def test_too_few_cases_never_make_clearing_easier(modality):
    manifest, seen = overconfident(modality)
    strict = calibrate(manifest, seen, Policy(disease_cleared=0.002))
    again = calibrate(strict, overconfident(modality, 60)[1], Policy())
    before, after = (
        sum(not refer(f, m.vocabulary).required for f in answers(m, seen)) for m in (strict, again)
    )
    assert 0 < after <= 1.1 * before


def test_a_finding_with_no_labels_keeps_its_thresholds():
    manifest, seen = overconfident("fundus")
    old = calibrate(manifest, seen, Policy(confidence=0.9, specificity={"dr": 0.8}))
    seen.labels[:, 1] = seen.labels[:, 3] = np.nan
    new = calibrate(old, replace(seen, logits=seen.logits / 2), Policy())
    same = [new.thresholds[name] == old.thresholds[name] for name in old.thresholds]
    assert same == [False, True, False, True]


def test_the_percentile_rule_flags_a_tenth_of_each_class():
    manifest, seen = overconfident("oct")
    found = answers(calibrate(manifest, seen, Policy(rule="percentile")), seen)
    for name in manifest.vocabulary.classes:
        flags = [f[name].uncertain for f in found if f[name].present]
        assert np.mean(flags) == pytest.approx(0.1, abs=0.01)


def test_a_cutoff_reaches_the_specificity_asked_for():
    manifest, seen = overconfident("fundus")
    found = answers(calibrate(manifest, seen, Policy(specificity={"amd": 0.8})), seen)
    said = np.array([f["amd"].present for f in found])
    assert said[seen.labels[:, 0] == 0].mean() == pytest.approx(0.2, abs=0.005)


def test_auc_agrees_with_scikit_learn_on_ties_and_weights():
    rng = np.random.default_rng(0)
    truth, scores, weights = (
        rng.random(200) < 0.3,
        rng.integers(9, size=200),
        rng.integers(3, size=200),
    )
    expected = roc_auc_score(truth, scores + truth, sample_weight=weights)
    assert statistics.auc(truth, scores + truth, weights) == pytest.approx(expected, abs=1e-4)


def test_copies_of_a_patient_do_not_narrow_the_interval():
    truth, patients = np.arange(30) % 2 == 0, np.arange(30).astype(str)
    scores = np.random.default_rng(0).normal(truth * 1.0)
    copied = statistics.auc_with_interval(*(np.repeat(a, 10) for a in (truth, scores, patients)))
    assert copied["interval"] == statistics.auc_with_interval(truth, scores, patients)["interval"]


def test_no_miss_in_299_bounds_the_rate_at_one_percent():
    assert statistics.rate(np.zeros(299, bool))["upper"] == 0.01


def test_a_refused_image_counts_as_a_miss(models, tmp_path):
    pictures = [*volume("xx..x_")]
    rows = ["amd,1", "amd,1", "normal,0", "amd,0", "normal,0", "normal,0"]
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    lines = [f"{index}.png,test,{row}\n" for index, row in enumerate(rows)]
    (tmp_path / "t.csv").write_text("image,split,diagnosis,cnv\n" + "".join(lines))
    figures = evaluate_bundle(models / "oct", tmp_path / "t.csv", "test", tmp_path)["sources"][
        "all"
    ]
    assert figures["diagnosis"]["before_referral"]["confusion"] == [
        [2, 0, 1, 0],
        [0] * 4,
        [1, 0, 1, 1],
    ]
    assert figures["diagnosis"]["before_referral"]["accuracy"]["rate"] == 0.5
    assert (figures["cleared"]["disease"]["count"], figures["refused"]["count"]) == (1, 1)
    assert figures["findings"]["macular_hole"]["auc"] is None
    assert figures["findings"]["amd"]["auc"] < figures["findings"]["amd"]["auc_of_read"]
    assert (tmp_path / "report.html").read_text().count("<figure>") == 2
