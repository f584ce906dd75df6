"""The decision table: from the passes' probabilities to findings, a diagnosis and a referral."""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from maculens.analysis.results import Diagnosis, Finding, Reason, Referral
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, OTHER, Priority, Vocabulary

NORMAL_DISPLAY = "None of the assessed findings in this image"
OTHER_DISPLAY = "An abnormality that this model does not name"
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


def median_probabilities(probabilities: Scores, manifest: Manifest) -> Scores:
    """Rounded as they are reported, so that a reader who redoes a comparison agrees with it."""
    medians: Scores = np.median(probabilities[..., : manifest.sampling.passes, :], axis=-2).round(4)
    return medians


def present_findings(medians: Scores, manifest: Manifest) -> NDArray[np.bool_]:
    """For medians whose last axis is the findings."""
    vocabulary = manifest.vocabulary
    present = medians >= np.array([manifest.thresholds[n].cutoff for n in vocabulary.findings])
    if rivals := vocabulary.rivals:
        present[..., :rivals] = np.eye(rivals, dtype=bool)[medians[..., :rivals].argmax(-1)]
    return present


def decide_findings(
    probabilities: Scores, manifest: Manifest, *, passes: int, histograms: bool = False
) -> dict[str, Finding]:
    """Decide on the calibrated passes, and describe the spread of the first `passes`."""
    vocabulary = manifest.vocabulary
    medians = median_probabilities(probabilities, manifest)
    intervals = np.quantile(probabilities[:passes], (0.05, 0.95), axis=0).round(4).T.tolist()
    presence = present_findings(medians, manifest)
    findings = {}
    for index, (name, label) in enumerate(vocabulary.findings.items()):
        stored, probability = manifest.thresholds[name], float(medians[index])
        present = bool(presence[index])
        confidence = probability if present else round(1 - probability, 4)
        threshold = stored.present if present else stored.absent
        uncertain = confidence < threshold
        counts = np.histogram(probabilities[:passes, index], 20, (0, 1))[0] if histograms else None
        findings[name] = Finding(
            display=label.display,
            probability=probability,
            interval=intervals[index],
            cutoff=None if index < vocabulary.rivals else stored.cutoff,
            present=present,
            confidence=confidence,
            threshold=threshold,
            uncertain=uncertain,
            refer=uncertain or (present and name != NORMAL),
            histogram=None if counts is None else counts.tolist(),
        )
    return findings


def leading_class(findings: dict[str, Finding], vocabulary: Vocabulary) -> str:
    """The likeliest class, with a present one before an absent, and a named one before `other`."""

    def rank(name: str) -> tuple[bool, bool, float]:
        finding = findings[name]
        named = finding.present and not vocabulary.classes[name].catch_all
        return finding.present, named, finding.probability

    return max(vocabulary.classes, key=rank)


def diagnose(findings: dict[str, Finding], vocabulary: Vocabulary) -> Diagnosis:
    name = leading_class(findings, vocabulary)
    if not findings[name].present:
        probability = round(1 - findings[name].probability, 4)
        return Diagnosis(
            label=NORMAL, display=NORMAL_DISPLAY, probability=probability, supported_by=[]
        )
    label = vocabulary.classes[name]
    return Diagnosis(
        label=OTHER if label.catch_all else name,
        display=OTHER_DISPLAY if label.catch_all else label.display,
        probability=findings[name].probability,
        supported_by=[sign for sign in label.signs if findings[sign].present],
    )


def refer(findings: dict[str, Finding], vocabulary: Vocabulary) -> Referral:
    labels = vocabulary.findings
    diseases = [name for name, finding in findings.items() if finding.present and name != NORMAL]
    reasons: list[Reason] = []
    priorities = [labels[name].priority for name in diseases]
    if diseases:
        reasons.append("disease")
    if any(findings[name].uncertain for name in vocabulary.classes):
        reasons.append("uncertain")
        priorities.append("undetermined")
    return Referral(
        required=bool(reasons),
        priority=max(priorities, key=PRIORITIES.index, default="none"),
        reasons=reasons,
        findings=[name for name, finding in findings.items() if finding.refer] if reasons else [],
    )


def merge_referrals(referrals: list[Referral]) -> Referral:
    reasons = [r for r in get_args(Reason) if any(r in referral.reasons for referral in referrals)]
    return Referral(
        required=bool(reasons),
        priority=max((referral.priority for referral in referrals), key=PRIORITIES.index),
        reasons=reasons,
        findings=list(dict.fromkeys(name for referral in referrals for name in referral.findings)),
    )


def refer_unread(reason: Reason) -> Referral:
    return Referral(required=True, priority="undetermined", reasons=[reason], findings=[])
