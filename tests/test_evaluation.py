from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from generated import volume
from handmade import CHECKS, manifest_of
from maculens.analysis.decisions import decide_findings
from maculens.analysis.referral import refer
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import to_probabilities
from maculens.datasets.cases import Case
from maculens.validation import statistics
from maculens.validation.calibration import calibrate
from maculens.validation.figures import measure
from maculens.validation.measures import answers_of
from maculens.validation.policy import Policy
from maculens.validation.predictions import Predictions
from maculens.validation.site import calibrate_bundle, evaluate_bundle


def overconfident(modality, count=3000, each=1):
    """A model whose logits are three times what they should be, on `each` images a patient."""
    rng = np.random.default_rng(0)
    honest = rng.normal(-1.5, 2.5, (count, 4))
    labels = (rng.random(honest.shape) < expit(honest)) * 1.0
    if modality == "oct":
        labels[:, :3] = np.eye(3)[(honest[:, :3] + rng.gumbel(size=(count, 3))).argmax(1)]
    cases = [Case(None, "val", str(n // each), row) for n, row in enumerate(labels)]
    passed, nothing = np.full((count, len(CHECKS)), -99), np.zeros((count, 0))
    seen = Predictions(
        cases, 3 * honest[:, None], passed, [None] * count, 3 * honest, nothing, nothing
    )
    return Manifest(**manifest_of(modality)), seen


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
    assert fitted.calibration["cleared"]["disease"]["count"] == missed.sum()


def test_each_severity_keeps_its_own_risk():
    manifest, seen = overconfident("fundus")
    risks = {"grave": {"finding": "dr", "cleared": 0.004}}
    fitted = calibrate(manifest, seen, Policy(disease_cleared=0.1, abnormal_cleared=1, risks=risks))
    cleared = answers_of(seen, fitted).cleared
    assert 0.001 < cleared[seen.labels[:, 1] == 1].mean() <= 0.004
    assert [name for name, group in fitted.calibration["cleared"].items() if group["binds"]] == [
        "grave"
    ]


def test_a_patients_b_scans_are_not_independent_eyes():
    one, many = (
        calibrate(*overconfident("oct", 600, each), Policy()).calibration["cleared"]["disease"]
        for each in (1, 30)
    )
    assert (one["enough_cases"], many["enough_cases"]) == (True, False)
    assert many["upper"] > 5 * one["upper"]


def test_probabilities_are_calibrated_at_the_stated_prevalence():
    manifest, seen = overconfident("fundus")
    usual, rare = (calibrate(manifest, seen, Policy(prevalence=p)) for p in ({}, {"amd": 0.01}))
    own = seen.labels[:, 0].mean()
    assert usual.calibration["prevalence"]["amd"] == pytest.approx(own, abs=1e-4)
    shift = rare.thresholds["amd"].bias - usual.thresholds["amd"].bias
    assert shift == pytest.approx(logit(0.01) - logit(own), abs=1e-3)


def test_calibrate_takes_the_operating_point_that_the_report_shows():
    manifest, seen = overconfident("fundus", 900)
    fitted = calibrate(manifest, seen, Policy())

    def points(each):
        return measure(seen, answers_of(seen, each), each, "val", 0.1).operating_points

    (offered,) = (point for point in points(fitted).choices if point.asked == 0.99)
    taken = points(calibrate(fitted, seen, Policy(sensitivity=0.99))).current
    assert taken == offered.model_copy(update={"asked": None})
    assert taken.misses == pytest.approx(100 * (1 - taken.sensitivity.rate), abs=0.1)
    assert 0.99 <= taken.sensitivity.rate < 0.995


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
    for case in seen.cases:
        case.labels[[1, 3]] = np.nan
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


def test_copies_of_a_patient_do_not_narrow_the_interval():
    truth, patients = np.arange(30) % 2 == 0, np.arange(30).astype(str)
    scores = np.random.default_rng(0).normal(truth * 1.0)
    low, high = statistics.auc_interval(*(np.repeat(a, 10) for a in (truth, scores, patients)))
    assert (low, high) == statistics.auc_interval(truth, scores, patients)
    assert low < roc_auc_score(truth, scores) < high < low + 0.5


def test_no_miss_in_299_bounds_the_rate_at_one_percent():
    assert statistics.rate(np.zeros(299, bool)).upper == 0.01


def test_a_refused_image_counts_as_a_miss(models, tmp_path):
    pictures = [*volume("xx..x_")]
    rows = ["amd,1", "amd,1", "normal,0", "amd,0", "normal,0", "normal,0"]
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    lines = [f"{index}.png,test,{row}\n" for index, row in enumerate(rows)]
    (tmp_path / "t.csv").write_text("image,split,diagnosis,cnv\n" + "".join(lines))
    report = evaluate_bundle(models / "oct", tmp_path / "t.csv", "test", tmp_path)
    figures, diseased = report.model_dump()["sources"]["all"], report.patients.diseased
    assert (
        diseased.referred.count,
        diseased.cleared.count,
        report.patients.healthy.retake.count,
    ) == (2, 1, 1)
    changes = calibrate_bundle(models / "oct", tmp_path / "t.csv", tmp_path / "new", "test", {})
    assert ["amd: specificity", "33.3% (1/3)"] in [row[:2] for row in changes.rows]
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
    assert "1 of the 3 with a named disease were missed" in (tmp_path / "report.html").read_text()


def test_an_operating_point_moves_no_threshold_that_the_labels_say_nothing_of():
    manifest, seen = overconfident("fundus", 600)
    old = calibrate(manifest, seen, Policy(disease_cleared=0.05))
    for case in seen.cases:
        case.labels[[0, 2]] = np.nan
    new = calibrate(old, replace(seen), Policy(sensitivity=0.8))
    same = [new.thresholds[name] == old.thresholds[name] for name in ("amd", "dr", "abnormal")]
    assert same == [True, False, True]
