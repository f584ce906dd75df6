"""Figures with their uncertainty. One that the data cannot give is None."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from scipy.stats import beta
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_auc_score

from maculens.analysis.decisions import Flags
from maculens.bundle.sampling import Scores

RESAMPLES = 500


class Rate(BaseModel):
    count: int
    of: int
    rate: float | None
    interval: tuple[float, float]
    """Two-sided, 95%."""
    upper: float
    """One-sided, 95%."""

    def __str__(self) -> str:
        return f"{self.rate:.1%} ({self.count}/{self.of})" if self.of else "n/a"


class Classification(BaseModel):
    confusion: list[list[int]]
    precision: float | None
    recall: float | None
    specificity: float | None
    f1: float | None


class Reliability(BaseModel):
    error: float | None
    points: list[tuple[float, float]]


class RiskCoverage(BaseModel):
    error_auc: float | None
    accuracy: list[float]


def share(part: float, whole: float) -> float | None:
    return round(float(part / whole), 4) if whole else None


def independent_count(patients: ArrayLike) -> float:
    """How many independent cases images are worth, if a patient's all go the same way (Kish)."""
    sizes = np.unique(patients, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum()) if sizes.size else 0


def rate(events: Flags, patients: ArrayLike | None = None) -> Rate:
    """A proportion, with Clopper-Pearson bounds for the number of independent cases behind it."""
    count, total = int(events.sum()), len(events)
    cases = total if patients is None else independent_count(patients)
    hits = cases * count / max(total, 1)
    low = beta.ppf(0.025, hits, cases - hits + 1) if count else 0
    high, upper = beta.ppf((0.975, 0.95), hits + 1, cases - hits) if count < total else (1, 1)
    return Rate(
        count=count,
        of=total,
        rate=share(count, total),
        interval=(round(low, 4), round(high, 4)),
        upper=round(upper, 4),
    )


def auc(truth: Flags, scores: Scores) -> float | None:
    return round(float(roc_auc_score(truth, scores)), 4) if 0 < truth.sum() < len(truth) else None


def auc_interval(truth: Flags, scores: Scores, patients: ArrayLike) -> tuple[float, float]:
    """95%, from resampling patients. It ranks once, where scikit-learn would for each resample."""
    names, owners = np.unique(patients, return_inverse=True)
    ranks, rng, values = np.unique(scores, return_inverse=True)[1], np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        weights = np.bincount(rng.integers(len(names), size=len(names)), None, len(names))[owners]
        positives, negatives = (np.bincount(ranks, side * weights) for side in (truth, ~truth))
        if pairs := positives.sum() * negatives.sum():
            values.append(positives @ (negatives.cumsum() - negatives / 2) / pairs)
    low, high = np.quantile(values, (0.025, 0.975)).round(4)
    return low, high


def classification(truth: Flags, said: Flags) -> Classification:
    table = (
        confusion_matrix(truth, said, labels=[False, True]) if len(truth) else np.zeros((2, 2), int)
    )
    (rejected, false), (missed, hits) = table
    return Classification(
        confusion=table.tolist(),
        precision=share(hits, hits + false),
        recall=share(hits, hits + missed),
        specificity=share(rejected, rejected + false),
        f1=share(2 * hits, 2 * hits + false + missed),
    )


def reliability(truth: Flags, probabilities: Scores) -> Reliability:
    """The expected calibration error over ten equal bins, and the bins."""
    if not len(truth):
        return Reliability(error=None, points=[])
    seen, said = calibration_curve(
        truth, probabilities, pos_label=True, n_bins=10, strategy="uniform"
    )
    counts = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], probabilities))
    return Reliability(
        error=share(np.abs(said - seen) @ counts[counts > 0], len(truth)),
        points=np.column_stack([said, seen]).round(4).tolist(),
    )


def risk_coverage(right: Flags, trust: Scores) -> RiskCoverage:
    """Accuracy as the least trusted answers are referred, and how well trust marks the errors."""
    if not len(right):
        return RiskCoverage(error_auc=None, accuracy=[])
    accuracy = right[np.argsort(-trust, kind="stable")].cumsum() / np.arange(1, len(right) + 1)
    kept = np.ceil(len(right) * (1 - np.arange(51) / 100)).astype(int)
    return RiskCoverage(error_auc=auc(right, trust), accuracy=accuracy[kept - 1].round(4).tolist())
