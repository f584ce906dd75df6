"""The scale and bias that make a logit a calibrated probability."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax

from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores
from maculens.validation.observations import Observations
from maculens.validation.thresholds import Changes


def fit_probabilities(manifest: Manifest, seen: Observations) -> Changes:
    """One temperature for exclusive classes, and Platt scaling for each other finding."""
    names, rivals = list(manifest.vocabulary.findings), manifest.vocabulary.rivals
    logits = np.median(seen.logits, axis=1).astype(float)
    changes: Changes = {}
    if rivals:
        known = ~np.isnan(seen.labels[:, :rivals]).any(1)
        weighted = (seen.labels[:, :rivals] * seen.weights[:, None])[known]
        scale, _ = _most_likely(
            lambda scaled: (weighted * log_softmax(scaled, axis=1)).sum(), logits[known, :rivals]
        )
        changes |= {name: {"scale": scale} for name in names[:rivals]}
    for index, name in enumerate(names[rivals:], rivals):
        known = ~np.isnan(truth := seen.labels[:, index])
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
