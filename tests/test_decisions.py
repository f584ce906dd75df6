"""The contract's decision table, row by row."""

import numpy as np
import pytest
from scipy.special import logit

from handmade import CHECKS, manifest_of
from maculens.analysis.clearing import _leading
from maculens.analysis.decisions import decide_findings, diagnose, grade
from maculens.analysis.frames import judge
from maculens.analysis.referral import merged, refer, referral
from maculens.analysis.results import Options
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Samples
from maculens_training.recipes.schema import read_recipe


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
        ("oct", {"macular_hole": 0.6}, ["disease", "uncertain"], "undetermined", ["macular_hole"]),
        ("oct", {"normal": 0.97, "cnv": 0.3}, ["uncertain"], "undetermined", ["cnv"]),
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


def screening(**changes):
    """A manifest with the shipped fundus findings."""
    vocabulary = read_recipe("fundus").vocabulary.model_dump()
    return Manifest(**manifest_of("fundus", vocabulary=vocabulary) | changes)


def screen(manifest, gate=(0, -1), **given):
    logits = logit([given.get(name, 0.01) for name in manifest.vocabulary.findings])
    return judge(Samples(np.array(gate), np.tile(logits, (100, 1)), {}), manifest, Options())


@pytest.mark.parametrize(
    ("given", "action", "priority", "sentence"),
    [
        ({}, "none", "none", "None of the assessed findings in this image."),
        (
            {"any_dr": 0.9},
            "none",
            "none",
            "Nothing that needs referral. Diabetic retinopathy grade: mild.",
        ),
        (
            {"dr": 0.9, "abnormal": 0.99, "glaucoma": 0.3},
            "refer",
            "routine",
            "Diabetic retinopathy, moderate or worse (probability 90%).",
        ),
        (
            {"dr": 0.99, "sight_threatening_dr": 0.9},
            "urgent",
            "urgent",
            "Severe or proliferative diabetic retinopathy (probability 90%).",
        ),
        (
            {"amd": 0.9, "neovascular_amd": 0.6},
            "refer",
            "undetermined",
            "Age-related macular degeneration (probability 90%). "
            "Possible signs of neovascular AMD (probability 60%).",
        ),
        (
            {"neovascular_amd": 0.6},
            "review",
            "undetermined",
            "Possible signs of neovascular AMD (probability 60%).",
        ),
        ({"drusen": 0.9}, "refer", "routine", "Drusen (probability 90%)."),
        (
            {"abnormal": 0.9},
            "refer",
            "undetermined",
            "An abnormality that this model does not name (probability 90%).",
        ),
    ],
)
def test_the_action_and_its_sentence(given, action, priority, sentence):
    referral = screen(screening(), **given).referral
    if (action, priority) == ("refer", "undetermined"):
        sentence += " Overall, the urgency is not known,"
        sentence += " so do not take the referral as routine."
    assert (referral.action, referral.priority, referral.sentence) == (action, priority, sentence)


def test_an_uncertain_finding_is_never_the_plain_diagnosis():
    assert decide("fundus", amd=0.6)[1].display == "Possible shown"
    assert "None of" not in decide("fundus", drusen=0.9)[1].display


def test_the_grade_is_the_highest_step_that_is_present():
    manifest = screening()
    findings = screen(manifest, any_dr=0.99, dr=0.99, sight_threatening_dr=0.9).findings
    assert grade(findings, manifest.vocabulary)["dr_grade"].name == "Severe"


def test_the_spread_of_the_passes_decides_what_is_uncertain():
    fields = manifest_of("fundus")
    fields["sampling"]["caution"] = 0.05
    steady, shaky = (np.tile(np.linspace(0.1 - d, 0.1 + 2 * d, 100)[:, None], 4) for d in (0, 0.07))
    flags = [
        decide_findings(p, Manifest(**fields), passes=100)["amd"].uncertain for p in (steady, shaky)
    ]
    assert flags == [False, True]
    assert not decide_findings(shaky, Manifest(**manifest_of("fundus")), passes=100)[
        "amd"
    ].uncertain


def test_plain_disease_in_a_poor_picture_is_still_reported():
    manifest = screening(plain_disease={"dr": 0.9})
    plain, faint = (screen(manifest, gate=(0, 1), dr=p) for p in (0.95, 0.85))
    assert (plain.referral.action, plain.referral.reasons) == ("refer", ["disease", "ungradable"])
    assert (faint.referral.action, faint.findings) == ("retake", {})
    assert screen(manifest, gate=(3, 1), dr=0.99).referral.reasons == ["unsupported"]


def test_a_cataract_is_referred_and_not_retaken():
    manifest = screening(gate=[CHECKS[0], CHECKS[1] | {"refer": True}])
    assert screen(manifest, gate=(0, 1)).referral.action == "refer"


def test_a_foreign_picture_is_not_blamed_on_its_quality_unless_that_is_far_worse():
    gates = ((2.5, 2), (1.2, 2))  # 1.8 and 0.5 over the limit for being foreign
    causes = [screen(screening(), gate=gate).refusal.cause for gate in gates]
    assert causes == ["foreign", "dark"]


def test_two_images_of_an_eye_name_each_urgent_finding_once():
    cnv, again, hole = (
        decide("oct", **given)[2]
        for given in (
            {"amd": 0.97, "cnv": 0.9},
            {"amd": 0.97, "cnv": 0.99},
            {"macular_hole": 0.97, "cnv": 0.9},
        )
    )
    assert {each.action for each in (cnv, again, hole)} == {"urgent"}
    assert _leading([cnv, again, hole]) == [cnv, hole]


@pytest.mark.parametrize(("other", "times"), [("refer", 1), ("urgent", 0)])
def test_an_open_priority_is_said_once_and_never_beside_an_urgent_one(other, times):
    open_one = referral("refer", "Something.", ["disease"], "undetermined")
    second = referral(other, "Another.", ["disease"], "urgent" if other == "urgent" else None)
    assert merged([open_one, second]).sentence.count("the urgency is not known") == times
