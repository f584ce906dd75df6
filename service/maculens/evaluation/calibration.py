"""Fit a bundle's probabilities and thresholds on labelled images, through the serving code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from rich.progress import track
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logit

from maculens.evaluation.labels import Case, patient_weights
from maculens.evaluation.statistics import rate
from maculens.evaluation.truth import eye_groups
from maculens.imaging.preparation import prepare
from maculens.inference.bundle import Bundle
from maculens.inference.decisions import median_probabilities, present_findings
from maculens.inference.manifest import Manifest, Probability, Thresholds
from maculens.inference.sampling import Scores, to_probabilities
from maculens.inference.vocabulary import NORMAL, Record

FEWEST = 5  # positives, and negatives, without which a finding's probabilities are left alone


class Policy(Record):
    rule: Literal["risk", "percentile"] = "risk"
    percentile: float = Field(default=10, ge=0, le=100)
    """Percentile rule: the share of each answer, in percent, that is called uncertain."""
    confidence: Probability = 0.8
    """Risk rule: an answer with less support than this is uncertain."""
    disease_cleared: Probability = 0.01
    """Risk rule: the share of eyes with a named disease that may go unreferred."""
    abnormal_cleared: Probability = 0.05
    """Risk rule: the same for eyes with any abnormality."""
    specificity: dict[str, Probability] = {}
    """Findings whose cutoff is set to reach this specificity, where that is below 0.5."""


@dataclass(frozen=True)
class Observations:
    labels: Scores
    """Images by findings."""
    logits: Scores
    """Images by passes by findings."""
    gate_scores: Scores
    weights: Scores


def observe(bundle: Bundle, cases: list[Case]) -> Observations:
    logits, gate_scores = [], []
    for case in track(cases, "Calibrating"):
        encoded = bundle.encode(prepare(case.picture(), bundle.manifest.preprocessing).pixels)
        logits.append(bundle.sample(encoded).logits)
        gate_scores.append(bundle.gate_scores(encoded))
    labels = np.array([case.labels for case in cases])
    return Observations(labels, np.array(logits), np.array(gate_scores), patient_weights(cases))


def calibrate(manifest: Manifest, seen: Observations, policy: Policy) -> Manifest:
    """The manifest with new thresholds, and a record of how they were fitted."""
    manifest = _updated(manifest, _fit_probabilities(manifest, seen))
    medians = median_probabilities(to_probabilities(seen.logits, manifest), manifest)
    manifest = _updated(manifest, _fit_cutoffs(manifest, medians, seen.labels, policy))
    present = present_findings(medians, manifest)
    record: dict[str, Any] = {"images": len(medians), "policy": policy.model_dump()}
    if policy.rule == "percentile":
        manifest = _updated(manifest, _by_percentile(manifest, medians, present, policy))
    else:
        floor = {"present": policy.confidence, "absent": policy.confidence}
        manifest = _updated(manifest, dict.fromkeys(manifest.thresholds, floor))
        changes, record["cleared"] = _by_risk(manifest, medians, present, seen.labels, policy)
        manifest = _updated(manifest, changes)
    return manifest.model_copy(update={"calibration": record})


Changes = dict[str, dict[str, float]]


def _updated(manifest: Manifest, changes: Changes) -> Manifest:
    thresholds = {
        name: Thresholds(**(dict(old) | {k: round(v, 4) for k, v in changes.get(name, {}).items()}))
        for name, old in manifest.thresholds.items()
    }
    return manifest.model_copy(update={"thresholds": thresholds})


def _fit_probabilities(manifest: Manifest, seen: Observations) -> Changes:
    """One temperature for exclusive classes, and Platt scaling for each other finding."""
    names, rivals = list(manifest.vocabulary.findings), manifest.vocabulary.rivals
    logits = np.median(seen.logits, axis=1).astype(float)
    changes: Changes = {}
    known = ~np.isnan(seen.labels[:, :rivals]).any(1)
    if rivals and known.sum() >= 2 * FEWEST:
        weighted = (seen.labels[:, :rivals] * seen.weights[:, None])[known]
        scale, _ = _most_likely(
            lambda scaled: (weighted * log_softmax(scaled, axis=1)).sum(), logits[known, :rivals]
        )
        changes |= {name: {"scale": scale} for name in names[:rivals]}
    for index, name in enumerate(names[rivals:], rivals):
        truth = seen.labels[:, index]
        if min((truth == 0).sum(), (truth == 1).sum()) >= FEWEST:
            known = ~np.isnan(truth)
            scale, bias = _platt(logits[known, index], truth[known], seen.weights[known])
            changes[name] = {"scale": scale, "bias": bias}
    return changes


def _platt(logits: Scores, truth: Scores, weights: Scores) -> tuple[float, float]:
    return _most_likely(lambda scaled: weights @ log_expit((2 * truth - 1) * scaled), logits)


def _most_likely(likelihood: Callable[[Scores], float], logits: Scores) -> tuple[float, float]:
    """A scale and a bias. The prior keeps a small, separable sample from giving certainties."""
    log_scale, bias = minimize(
        lambda x: 8 * x[0] ** 2 + 0.5 * x[1] ** 2 - likelihood(np.exp(x[0]) * logits + x[1]), [0, 0]
    ).x
    return math.exp(log_scale), float(bias)


def _fit_cutoffs(manifest: Manifest, medians: Scores, labels: Scores, policy: Policy) -> Changes:
    changes = {}
    for index, name in enumerate(manifest.vocabulary.findings):
        negatives = medians[labels[:, index] == 0, index]
        if name in policy.specificity and len(negatives) >= FEWEST:
            cutoff = np.quantile(negatives, policy.specificity[name], method="higher") + 1e-4
            changes[name] = {"cutoff": min(float(cutoff), 0.5)}
    return changes


def _by_percentile(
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


def _by_risk(
    manifest: Manifest, medians: Scores, present: NDArray[np.bool_], labels: Scores, policy: Policy
) -> tuple[Changes, dict[str, Any]]:
    """Raise the support that clearing an eye needs, until few enough diseased eyes have it.

    All classes share one limit on the likelihood ratio of disease. With a single number fitted,
    the k-th lowest of n diseased eyes leaves an expected k / (n + 1) of new ones below it.
    """
    vocabulary = manifest.vocabulary
    names = list(vocabulary.findings)
    if vocabulary.exclusive:
        answer, watched = "present", [names.index(NORMAL)] if NORMAL in names else []
        doubt, sick = 1 - medians[:, watched], labels[:, watched] == 0
    else:
        answer, watched = "absent", list(range(len(vocabulary.classes)))
        doubt, sick = medians[:, watched], labels[:, watched] == 1
    prior = logit((sick.sum(0) + 1) / ((~np.isnan(labels[:, watched])).sum(0) + 2))
    ratios = (logit(doubt.clip(1e-4, 1 - 1e-4)) - prior).max(1, initial=-np.inf)
    ratios[present[:, [name != NORMAL for name in names]].any(1)] = np.inf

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
