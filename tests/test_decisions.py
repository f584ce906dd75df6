"""The contract's decision table, row by row."""

import numpy as np
import pytest

from handmade import manifest_of
from maculens.analysis.decisions import decide_findings, diagnose, refer
from maculens.bundle.manifest import Manifest


def decide(modality, stored=None, **probabilities):
    """Findings that are not named are confidently absent."""
    fields = manifest_of(modality)
    fields["thresholds"] |= stored or {}
    manifest = Manifest(**fields)
    vocabulary = manifest.vocabulary
    passes = np.tile([probabilities.get(name, 0.01) for name in vocabulary.findings], (100, 1))
    findings = decide_findings(passes, manifest, passes=100)
    return findings, diagnose(findings, vocabulary), refer(findings, vocabulary)


@pytest.mark.parametrize(
    ("probability", "present", "confidence", "threshold", "uncertain", "referred"),
    [
        (0.05, False, 0.95, 0.9, False, False),
        (0.1, False, 0.9, 0.9, False, False),
        (0.11, False, 0.89, 0.9, True, True),
        (0.3999, False, 0.6001, 0.9, True, True),
        (0.4, True, 0.4, 0.7, True, True),
        (0.7, True, 0.7, 0.7, False, True),
        (0.99, True, 0.99, 0.7, False, True),
    ],
)
def test_independent_finding(probability, present, confidence, threshold, uncertain, referred):
    stored = {"amd": {"cutoff": 0.4, "present": 0.7, "absent": 0.9}}
    amd = decide("fundus", stored, amd=probability)[0]["amd"]
    assert (amd.present, amd.confidence, amd.threshold) == (present, confidence, threshold)
    assert (amd.uncertain, amd.refer) == (uncertain, referred)


def test_the_highest_exclusive_class_is_present_however_low():
    findings, diagnosis, _ = decide("oct", amd=0.3, macular_hole=0.35, normal=0.3)
    assert [name for name, f in findings.items() if f.present] == ["macular_hole"]
    assert (diagnosis.label, diagnosis.probability) == ("macular_hole", 0.35)


@pytest.mark.parametrize(("probability", "referred"), [(0.95, False), (0.7, True)])
def test_normal_is_referred_only_when_uncertain(probability, referred):
    assert decide("oct", normal=probability)[0]["normal"].refer is referred


@pytest.mark.parametrize(
    ("given", "label", "probability", "supported_by"),
    [
        ({"amd": 0.9, "dr": 0.6, "abnormal": 0.99, "drusen": 0.9}, "amd", 0.9, ["drusen"]),
        ({"amd": 0.6, "dr": 0.9, "abnormal": 0.99, "drusen": 0.9}, "dr", 0.9, []),
        ({"amd": 0.9}, "amd", 0.9, []),
        ({"amd": 0.4, "abnormal": 0.8}, "other", 0.8, []),
        ({"amd": 0.1, "abnormal": 0.3, "drusen": 0.9}, "normal", 0.7, []),
    ],
)
def test_fundus_diagnosis(given, label, probability, supported_by):
    diagnosis = decide("fundus", **given)[1]
    assert (diagnosis.label, diagnosis.probability) == (label, probability)
    assert diagnosis.supported_by == supported_by


@pytest.mark.parametrize(
    ("modality", "given", "reasons", "priority", "findings"),
    [
        ("fundus", {}, [], "none", []),
        ("fundus", {"drusen": 0.4}, [], "none", []),
        ("fundus", {"drusen": 0.9}, ["disease"], "routine", ["drusen"]),
        ("fundus", {"dr": 0.4}, ["uncertain"], "undetermined", ["dr"]),
        ("fundus", {"dr": 0.6}, ["disease", "uncertain"], "undetermined", ["dr"]),
        ("fundus", {"amd": 0.9, "drusen": 0.9}, ["disease"], "undetermined", ["amd", "drusen"]),
        ("oct", {"normal": 0.97}, [], "none", []),
        ("oct", {"amd": 0.97}, ["disease"], "routine", ["amd"]),
        ("oct", {"amd": 0.97, "cnv": 0.9}, ["disease"], "urgent", ["amd", "cnv"]),
        ("oct", {"normal": 0.97, "cnv": 0.9}, ["disease"], "urgent", ["cnv"]),
        ("oct", {"macular_hole": 0.6}, ["disease", "uncertain"], "urgent", ["macular_hole"]),
    ],
)
def test_referral(modality, given, reasons, priority, findings):
    referral = decide(modality, **given)[2]
    assert (referral.reasons, referral.priority, referral.findings) == (reasons, priority, findings)
    assert referral.required is bool(reasons)


def test_probability_is_the_median_and_the_interval_the_central_90_percent():
    passes = np.tile(np.linspace(0, 1, 101)[:100, None] ** 2, 4)
    amd = decide_findings(passes, Manifest(**manifest_of("fundus")), passes=100)["amd"]
    assert amd.probability == pytest.approx(0.495**2, abs=1e-3)
    assert amd.interval == pytest.approx((0.0495**2, 0.9405**2), abs=1e-3)


def test_passes_beyond_the_calibrated_ones_move_only_the_interval():
    passes = np.concatenate([np.full((100, 4), 0.1), np.full((900, 4), 0.9)])
    amd = decide_findings(passes, Manifest(**manifest_of("fundus")), passes=1000)["amd"]
    assert (amd.probability, amd.present, amd.interval) == (0.1, False, (0.1, 0.9))
