"""The rules that set cutoffs, and the confidence below which an answer is uncertain."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import expit, logit

from maculens.bundle.manifest import Manifest, Probability
from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, Record
from maculens.datasets.truth import eye_groups
from maculens.validation.observations import Observations
from maculens.validation.statistics import rate

FEWEST = 5  # positives, and negatives, without which a finding's probabilities are left alone
Changes = dict[str, dict[str, float]]


class Policy(Record):
    rule: Literal["risk", "percentile"] = "risk"
    scale_probabilities: bool = True
    percentile: float = Field(default=10, ge=0, le=100)
    """Percentile rule: the share of each answer, in percent, that is called uncertain."""
    confidence: Probability = 0.8
    """Risk rule: an answer with less support than this is uncertain."""
    disease_cleared: float = Field(default=0.01, gt=0, le=1)
    """Risk rule: the share of eyes with a named disease that may go unreferred."""
    abnormal_cleared: float = Field(default=0.05, gt=0, le=1)
    """Risk rule: the same for eyes with any abnormality."""
    specificity: dict[str, Probability] = {}
    """Findings whose cutoff is set to reach this specificity, where that is below 0.5."""


def fit_cutoffs(manifest: Manifest, medians: Scores, labels: Scores, policy: Policy) -> Changes:
    changes = {}
    for index, name in enumerate(manifest.vocabulary.findings):
        negatives = medians[labels[:, index] == 0, index]
        if name in policy.specificity and len(negatives) >= FEWEST:
            cutoff = np.quantile(negatives, policy.specificity[name], method="higher") + 1e-4
            changes[name] = {"cutoff": min(float(cutoff), 0.5)}
    return changes


def by_percentile(
    manifest: Manifest, medians: Scores, present: NDArray[np.bool_], policy: Policy
) -> Changes:
    """The OCT paper's rule, for each finding and answer."""
    changes: Changes = {}
    for index, name in enumerate(manifest.vocabulary.findings):
        column, said = medians[:, index], present[:, index]
        answers = {"present": column[said]}
        # A rival's absence is no answer of its own, and would flag a further tenth for each class.
        if index >= manifest.vocabulary.rivals:
            answers["absent"] = 1 - column[~said]
        changes[name] = {
            answer: float(np.percentile(support, policy.percentile))
            for answer, support in answers.items()
            if support.size
        }
    return changes


def by_risk(
    manifest: Manifest,
    medians: Scores,
    present: NDArray[np.bool_],
    seen: Observations,
    policy: Policy,
) -> tuple[Changes, dict[str, Any]]:
    """Raise the support that clearing an eye needs, until few enough diseased eyes have it.

    All classes share one limit on the likelihood ratio of disease. With a single number fitted,
    the k-th lowest of n diseased eyes leaves an expected k / (n + 1) of new ones below it.
    """
    vocabulary, labels = manifest.vocabulary, seen.labels
    names = list(vocabulary.findings)
    if vocabulary.exclusive:
        answer, watched = "present", [names.index(NORMAL)] if NORMAL in names else []
        doubt, sick = 1 - medians[:, watched], labels[:, watched] == 0
    else:
        answer, watched = "absent", list(range(len(vocabulary.classes)))
        doubt, sick = medians[:, watched], labels[:, watched] == 1
    prior = logit((sick.sum(0) + 1) / ((~np.isnan(labels[:, watched])).sum(0) + 2))
    ratios = (logit(doubt.clip(1e-4, 1 - 1e-4)) - prior).max(1, initial=-np.inf)
    ratios[present[:, [name != NORMAL for name in names]].any(1) | seen.refused(manifest)] = np.inf

    groups = eye_groups(labels, vocabulary)
    risks = {"disease": policy.disease_cleared, "abnormal": policy.abnormal_cleared}
    limit = np.inf
    for group, risk in risks.items():
        if (ranked := np.sort(ratios[groups[group]])).size:
            limit = min(
                limit, ranked[np.clip(int(risk * (ranked.size + 1)) - 1, 0, ranked.size - 1)]
            )
    record = {
        group: rate(ratios[groups[group]] < limit)
        | {"risk": risk, "enough_cases": bool(risk * (groups[group].sum() + 1) >= 1)}
        for group, risk in risks.items()
    }
    # Where most validation eyes are abnormal, few healthy ones ever reach the usual confidence.
    floor = policy.confidence if vocabulary.exclusive else 0.5
    needed = np.clip(1 - expit(limit + prior) + 1e-4, floor, 1)
    return {names[i]: {answer: float(v)} for i, v in zip(watched, needed, strict=True)}, record
