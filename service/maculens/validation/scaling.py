"""The scale and bias that make a logit a calibrated probability."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, logit

from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores
from maculens.validation.policy import Policy
from maculens.validation.predictions import Predictions
from maculens.validation.thresholds import Changes


def fit_probabilities(manifest: Manifest, seen: Predictions, policy: Policy) -> Changes:
    """One temperature for exclusive classes, and Platt scaling for each other finding."""
    names, count = list(manifest.vocabulary.findings), manifest.vocabulary.exclusive_count
    logits, weights = np.median(seen.logits, axis=1).astype(float), _weights(manifest, seen)
    own = prevalences(manifest, seen, Policy())
    changes: Changes = {}
    if count:
        known = ~np.isnan(seen.labels[:, :count]).any(1)
        weighted = (seen.labels[:, :count] * weights[:, None])[known]
        scale, _ = _most_likely(
            lambda scaled: (weighted * log_softmax(scaled, axis=1)).sum(), logits[known, :count]
        )
        changes |= {name: {"scale": scale} for name in names[:count]}
    for index, name in enumerate(names[count:], count):
        known = ~np.isnan(truth := seen.labels[:, index])
        scale, bias = _platt(logits[known, index], truth[known], weights[known])
        if name in policy.prevalence and 0 < own.get(name, 0) < 1:
            bias += logit(policy.prevalence[name]) - logit(own[name])
        changes[name] = {"scale": scale, "bias": bias}
    return changes


def prevalences(manifest: Manifest, seen: Predictions, policy: Policy) -> dict[str, float]:
    """The share of eyes with each finding at which its probabilities are calibrated."""
    weights = _weights(manifest, seen)
    positive, known = weights @ (seen.labels == 1), weights @ ~np.isnan(seen.labels)
    return {
        name: policy.prevalence.get(name, round(float(part / whole), 4))
        for name, part, whole in zip(manifest.vocabulary.findings, positive, known, strict=True)
        if whole
    }


def _weights(manifest: Manifest, seen: Predictions) -> Scores:
    """A refused image is given no probabilities."""
    return seen.weights * ~seen.refused(manifest)


def _platt(logits: Scores, truth: Scores, weights: Scores) -> tuple[float, float]:
    return _most_likely(lambda scaled: weights @ log_expit((2 * truth - 1) * scaled), logits)


def _most_likely(likelihood: Callable[[Scores], float], logits: Scores) -> tuple[float, float]:
    """A scale and a bias. The prior keeps a small, separable sample from giving certainties."""
    log_scale, bias = minimize(
        lambda x: 8 * x[0] ** 2 + 0.5 * x[1] ** 2 - likelihood(np.exp(x[0]) * logits + x[1]), [0, 0]
    ).x
    return math.exp(log_scale), float(bias)
