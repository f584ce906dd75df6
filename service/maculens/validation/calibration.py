"""Fit a bundle's probabilities and thresholds on labelled images, through the serving code."""

import math
from typing import Any

import numpy as np
from scipy.special import expit, logit

from maculens.analysis.decisions import median_probabilities, present_findings
from maculens.bundle.manifest import Manifest, Thresholds
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.notices import notice
from maculens.validation.observations import Observations
from maculens.validation.scaling import fit_probabilities
from maculens.validation.thresholds import (
    FEWEST,
    Changes,
    Policy,
    by_percentile,
    by_risk,
    fit_cutoffs,
)


def calibrate(old: Manifest, seen: Observations, policy: Policy) -> Manifest:
    """The manifest with new thresholds, and a record of how they were fitted."""
    kept = _too_few_labels(old, seen.labels)
    cautions = []
    if kept:
        outcome = "the old thresholds stay" if old.calibration else "calibration is unchecked"
        cautions.append(f"{', '.join(kept)}: under {FEWEST} positives or negatives, so {outcome}.")

    def updated(manifest: Manifest, changes: Changes) -> Manifest:
        settled = kept if old.calibration else []
        return _updated(manifest, {n: change for n, change in changes.items() if n not in settled})

    manifest = old
    if policy.scale_probabilities:
        # Exclusive classes share one scale, and so are scaled together or not at all.
        rivals = set(list(old.vocabulary.findings)[: old.vocabulary.rivals])
        unscaled = set(kept) if rivals <= set(kept) else set(kept) - rivals
        fitted = fit_probabilities(manifest, seen)
        manifest = _updated(manifest, {n: c for n, c in fitted.items() if n not in unscaled})
    medians = median_probabilities(to_probabilities(seen.logits, manifest), manifest)
    manifest = updated(manifest, fit_cutoffs(manifest, medians, seen.labels, policy))
    present = present_findings(medians, manifest)
    record: dict[str, Any] = {"images": len(medians), "policy": policy.model_dump()}
    if policy.rule == "percentile":
        manifest = updated(manifest, by_percentile(manifest, medians, present, policy))
    else:
        floor = {"present": policy.confidence, "absent": policy.confidence}
        manifest = updated(manifest, dict.fromkeys(manifest.thresholds, floor))
        changes, record["cleared"] = by_risk(manifest, medians, present, seen, policy)
        if short := {name: g for name, g in record["cleared"].items() if not g["enough_cases"]}:
            cautions += [_too_few_cases(*group) for group in short.items()]
            if old.calibration:
                changes = _no_looser(changes, old, manifest)
                cautions.append("So clearing an eye is no easier than it was before.")
        manifest = updated(manifest, changes)
    for caution in cautions:
        notice(caution)
    return manifest.model_copy(update={"calibration": record | {"cautions": cautions}})


def _too_few_labels(manifest: Manifest, labels: Scores) -> list[str]:
    enough = np.minimum((labels == 0).sum(0), (labels == 1).sum(0)) >= FEWEST
    return [n for n, ok in zip(manifest.vocabulary.findings, enough, strict=True) if not ok]


def _too_few_cases(group: str, figures: dict[str, Any]) -> str:
    eyes = {"disease": "eyes with a named disease", "abnormal": "abnormal eyes"}[group]
    return (
        f"Too few cases for a risk of {figures['risk']:.1%}: there are {figures['of']} {eyes}, and "
        f"it takes {math.ceil(1 / figures['risk']) - 1}. They bound the share that is cleared "
        f"only at {figures['upper']:.1%}."
    )


def _no_looser(changes: Changes, old: Manifest, new: Manifest) -> Changes:
    """Each old threshold, carried over to the new scale of its probability, is a floor."""

    def carried(name: str, answer: str) -> float:
        before, after = old.thresholds[name], new.thresholds[name]
        sign = 1 if answer == "present" else -1
        raw = (sign * logit(getattr(before, answer)) - before.bias) / before.scale
        return float(expit(sign * (raw * after.scale + after.bias)))

    return {
        name: {answer: max(value, carried(name, answer)) for answer, value in change.items()}
        for name, change in changes.items()
    }


def _updated(manifest: Manifest, changes: Changes) -> Manifest:
    thresholds = {
        name: Thresholds(**(dict(old) | {k: round(v, 4) for k, v in changes.get(name, {}).items()}))
        for name, old in manifest.thresholds.items()
    }
    return manifest.model_copy(update={"thresholds": thresholds})
