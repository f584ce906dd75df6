"""The rules that set cutoffs, and the confidence below which an answer is uncertain.

The risk rule fits one number, the tolerance: the log-odds of disease that a cleared eye may have.
Which images a tolerance clears is asked of the service's own decision code.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from maculens.analysis.decisions import Flags, Spread, concerns, decide
from maculens.bundle.manifest import Manifest, Thresholds
from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL
from maculens.datasets.truth import eye_groups
from maculens.validation.policy import FEWEST, Policy
from maculens.validation.predictions import Predictions

TOLERANCES = np.linspace(-10, 2, 601)
Changes = dict[str, dict[str, float]]


class Group(NamedTuple):
    words: str
    members: Flags
    risk: float


def updated(manifest: Manifest, changes: Mapping[str, Mapping[str, float]]) -> Manifest:
    thresholds = {
        name: Thresholds(**(dict(old) | {k: round(v, 4) for k, v in changes.get(name, {}).items()}))
        for name, old in manifest.thresholds.items()
    }
    return manifest.model_copy(update={"thresholds": thresholds})


def fit_cutoffs(manifest: Manifest, medians: Scores, labels: Scores, policy: Policy) -> Changes:
    changes = {}
    for index, name in enumerate(manifest.vocabulary.findings):
        negatives = medians[labels[:, index] == 0, index]
        if name in policy.specificity and len(negatives) >= FEWEST:
            cutoff = np.quantile(negatives, policy.specificity[name], method="higher") + 1e-4
            changes[name] = {"cutoff": min(float(cutoff), 0.5)}
    return changes


def by_percentile(manifest: Manifest, spread: Spread, policy: Policy) -> Changes:
    """The OCT paper's rule, for each finding and answer."""
    decisions, changes = decide(spread, manifest), {}
    for index, name in enumerate(manifest.vocabulary.findings):
        said, support = decisions.present[:, index], decisions.confidence[:, index]
        answers = {"present": support[said]}
        # An exclusive class's absence is no answer of its own, and would flag a further tenth.
        if index >= manifest.vocabulary.exclusive_count:
            answers["absent"] = support[~said]
        changes[name] = {
            answer: float(np.percentile(values, policy.percentile))
            for answer, values in answers.items()
            if values.size
        }
    return changes


def too_few_labels(manifest: Manifest, labels: Scores) -> list[str]:
    enough = np.minimum((labels == 0).sum(0), (labels == 1).sum(0)) >= FEWEST
    return [n for n, ok in zip(manifest.vocabulary.findings, enough, strict=True) if not ok]


def sparing(manifest: Manifest, labels: Scores, policy: Policy) -> Policy:
    """Labels that say too little of a finding must not move the threshold that it has."""
    held = too_few_labels(manifest, labels) if manifest.calibration else []
    return policy.model_copy(update={"weights": policy.weights | dict.fromkeys(held, 0)})


def at_tolerance(manifest: Manifest, policy: Policy, tolerance: float) -> Changes:
    """The support that clearing an eye needs. A finding with no weight is left as it is."""
    vocabulary = manifest.vocabulary
    classes = [NORMAL] if vocabulary.exclusive else vocabulary.classes
    weights = dict.fromkeys(classes, 1.0) | policy.weights
    # Where most validation eyes are abnormal, few healthy ones ever reach the usual confidence.
    floor = policy.confidence if vocabulary.exclusive else 0.5
    return {
        name: {
            "present" if name == NORMAL else "absent": max(
                expit(math.log(weight) - tolerance), floor
            )
        }
        for name, weight in weights.items()
        if weight and name in vocabulary.findings
    }


def least_tolerances(manifest: Manifest, spread: Spread, policy: Policy) -> Scores:
    """For each image, the least tolerance at which it raises no concern; infinite if none."""
    least = np.full(len(spread.median), np.inf)
    rows = np.arange(len(least))
    for tolerance in TOLERANCES[::-1]:
        trial = updated(manifest, at_tolerance(manifest, policy, tolerance))
        decisions = decide(Spread(*(part[rows] for part in spread)), trial)
        found, doubted = concerns(decisions.present, decisions.uncertain, manifest.vocabulary)
        rows = rows[~(found | doubted).any(1)]
        least[rows] = tolerance
    return least


def tolerance_for(least: Scores, risk: float) -> float:
    """Below the k-th lowest of n diseased cases, an expected k / (n + 1) of new ones lie."""
    if not least.size or risk >= 1:
        return float(TOLERANCES[-1])
    rank = np.clip(int(risk * (least.size + 1) + 1e-9) - 1, 0, least.size - 1)
    return float(min(np.sort(least)[rank] - np.diff(TOLERANCES[:2])[0], TOLERANCES[-1]))


def risk_groups(seen: Predictions, manifest: Manifest, policy: Policy) -> dict[str, Group]:
    eyes, names = eye_groups(seen.cases, manifest.vocabulary), list(manifest.vocabulary.findings)
    groups = {
        "disease": Group("a named disease", eyes["disease"], policy.disease_cleared),
        "abnormal": Group("any abnormality", eyes["abnormal"], policy.abnormal_cleared),
    }
    for name, risk in policy.risks.items():
        if risk.finding in names:
            members = seen.labels[:, names.index(risk.finding)] == 1
            members &= [risk.matches(case.cells) for case in seen.cases]
            if members.any():
                groups[name] = Group(name.replace("_", " "), members, risk.cleared)
    return {name: group for name, group in groups.items() if group.risk < 1}
