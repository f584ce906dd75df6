"""Figures with their uncertainty. One that the data cannot give is None."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta

from maculens.bundle.sampling import Scores

Flags = NDArray[np.bool_]


def share(part: float, whole: float) -> float | None:
    return round(float(part / whole), 4) if whole else None


def rate(events: Flags) -> dict[str, Any]:
    """A proportion, with its one-sided 95% Clopper-Pearson upper bound."""
    count, total = int(events.sum()), len(events)
    upper = float(beta.ppf(0.95, count + 1, total - count)) if count < total else 1.0
    return {"count": count, "of": total, "rate": share(count, total), "upper": round(upper, 4)}


def auc(truth: Flags, scores: Scores, weights: ArrayLike = 1) -> float | None:
    _, ranks = np.unique(scores, return_inverse=True)
    positives = np.bincount(ranks, truth * np.asarray(weights))
    negatives = np.bincount(ranks, ~truth * np.asarray(weights))
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return share(wins, positives.sum() * negatives.sum())


def auc_with_interval(truth: Flags, scores: Scores, patients: Sequence[str]) -> dict[str, Any]:
    """The AUC, and its 95% interval from resampling patients, whose images are not independent."""
    figures: dict[str, Any] = {"positives": int(truth.sum()), "negatives": int((~truth).sum())}
    if truth.all() or not truth.any():
        return figures | {"auc": None, "interval": None}
    names, owners = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), [1 / len(names)] * len(names), 500)
    resampled = [v for draw in draws if (v := auc(truth, scores, draw[owners])) is not None]
    interval = np.quantile(resampled, (0.025, 0.975)).round(4).tolist()
    return figures | {"auc": auc(truth, scores), "interval": interval}


def classification(truth: Flags, said: Flags) -> dict[str, Any]:
    hits, false, missed = (int(f.sum()) for f in (truth & said, ~truth & said, truth & ~said))
    rejected = len(truth) - hits - false - missed
    return {
        "confusion": [[rejected, false], [missed, hits]],
        "precision": share(hits, hits + false),
        "recall": share(hits, hits + missed),
        "specificity": share(rejected, rejected + false),
        "f1": share(2 * hits, 2 * hits + false + missed),
    }


def reliability(truth: Flags, probabilities: Scores) -> dict[str, Any]:
    """The expected calibration error over ten equal bins, and the bins."""
    bins = np.minimum(probabilities * 10, 9).astype(int)
    counts, said, seen = (np.bincount(bins, w, 10) for w in (None, probabilities, truth))
    points = [[share(s, n), share(t, n)] for s, t, n in zip(said, seen, counts, strict=True) if n]
    return {"error": share(np.abs(said - seen).sum(), len(truth)), "points": points}


def risk_coverage(right: Flags, trust: Scores) -> dict[str, Any]:
    """Accuracy as the least trusted answers are referred, and how well trust marks the errors."""
    if not len(right):
        return {"error_auc": None, "accuracy": []}
    accuracy = right[np.argsort(-trust, kind="stable")].cumsum() / np.arange(1, len(right) + 1)
    kept = np.ceil(len(right) * (1 - np.arange(51) / 100)).astype(int)
    return {"error_auc": auc(right, trust), "accuracy": accuracy[kept - 1].round(4).tolist()}
