"""Fit a bundle's probabilities and thresholds on its stored predictions."""

import math
from typing import Any

import numpy as np
from scipy.special import expit, logit

from maculens.analysis.decisions import Spread, spread_of
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import to_probabilities
from maculens.errors import LabelError
from maculens.notices import notice
from maculens.validation.policy import FEWEST, Policy
from maculens.validation.predictions import Predictions
from maculens.validation.scaling import fit_probabilities, prevalences
from maculens.validation.statistics import independent_count, rate
from maculens.validation.thresholds import (
    Changes,
    at_tolerance,
    by_percentile,
    fit_cutoffs,
    least_tolerances,
    risk_groups,
    sparing,
    tolerance_for,
    too_few_labels,
    updated,
)
from maculens.validation.visits import TradeOff


def calibrate(old: Manifest, seen: Predictions, policy: Policy) -> Manifest:
    """The manifest with new thresholds, and a record of how they were fitted."""
    findings, scarce = old.vocabulary.findings, too_few_labels(old, seen.labels)
    cautions = []
    if scarce:
        outcome = "the old thresholds stay" if old.calibration else "calibration is unchecked"
        cautions.append(
            f"{', '.join(scarce)}: under {FEWEST} positives or negatives, so {outcome}."
        )
    settled = scarce if old.calibration else []

    def changed(manifest: Manifest, changes: Changes) -> Manifest:
        return updated(manifest, {n: change for n, change in changes.items() if n not in settled})

    manifest = old.model_copy(
        update={
            "sampling": old.sampling.model_copy(update={"caution": policy.caution}),
            "plain_disease": {n: p for n, p in policy.plain_disease.items() if n in findings},
        }
    )
    record: dict[str, Any] = {
        "images": len(seen.cases),
        "patients": len(set(seen.patients)),
        "policy": policy.model_dump(mode="json"),
        "prevalence": old.calibration.get("prevalence", {}),
    }
    policy = sparing(old, seen.labels, policy)
    # An operating point is taken as the report showed it, on the probabilities that it had.
    if policy.scale_probabilities and not (policy.sensitivity and old.calibration):
        # Exclusive classes share one scale, and so are scaled together or not at all.
        together = set(list(findings)[: old.vocabulary.exclusive_count])
        unscaled = set(scarce) if together <= set(scarce) else set(scarce) - together
        fitted = fit_probabilities(manifest, seen, policy)
        manifest = updated(manifest, {n: c for n, c in fitted.items() if n not in unscaled})
        stated = prevalences(manifest, seen, policy)
        record["prevalence"] |= {n: share for n, share in stated.items() if n not in unscaled}
    spread = spread_of(to_probabilities(seen.logits, manifest), manifest)
    if policy.sensitivity:
        manifest = _by_sensitivity(manifest, seen, policy, cautions)
    elif policy.rule == "percentile":
        manifest = changed(manifest, fit_cutoffs(manifest, spread.median, seen.labels, policy))
        manifest = changed(manifest, by_percentile(manifest, spread, policy))
    else:
        manifest = changed(manifest, fit_cutoffs(manifest, spread.median, seen.labels, policy))
        usual = {"present": policy.confidence, "absent": policy.confidence}
        manifest = changed(manifest, {n: usual | {**policy.fixed.get(n, {})} for n in findings})
        changes, short, record["cleared"] = _by_risk(manifest, seen, spread, policy)
        cautions += short
        if short and old.calibration:
            changes = _no_looser(changes, old, manifest)
            cautions.append("So clearing an eye is no easier than it was before.")
        manifest = changed(manifest, changes)
    for caution in cautions:
        notice(caution)
    return manifest.model_copy(update={"calibration": record | {"cautions": cautions}})


def _by_risk(
    manifest: Manifest, seen: Predictions, spread: Spread, policy: Policy
) -> tuple[Changes, list[str], dict[str, Any]]:
    """The greatest tolerance that keeps every risk, the risks with too few cases, and a record."""
    least = np.where(seen.refused(manifest), np.inf, least_tolerances(manifest, spread, policy))
    groups = risk_groups(seen, manifest, policy)
    allowed = {name: tolerance_for(least[g.members], g.risk) for name, g in groups.items()}
    tolerance = min(allowed.values(), default=math.inf)
    short, record = [], {}
    for name, (words, members, risk) in groups.items():
        cases, needed = independent_count(seen.patients[members]), math.ceil(1 / risk) - 1
        cleared = rate(least[members] <= tolerance, seen.patients[members])
        facts = {"risk": risk, "enough_cases": cases >= needed, "binds": allowed[name] == tolerance}
        record[name] = cleared.model_dump(mode="json") | facts
        if cases < needed:
            short.append(
                f"Too few cases for a risk of {risk:.1%}: there are {cases:.0f} independent ones "
                f"with {words}, and it takes {needed}. They bound the share that is cleared only "
                f"at {cleared.upper:.1%}."
            )
    return at_tolerance(manifest, policy, tolerance), short, record


def _by_sensitivity(
    manifest: Manifest, seen: Predictions, policy: Policy, cautions: list[str]
) -> Manifest:
    assert policy.sensitivity
    trade = TradeOff(seen, manifest, policy)
    count = int(trade.visits.diseased.sum())
    if count * (1 - policy.sensitivity) < 1:
        if not count:
            raise LabelError(
                "A sensitivity needs patients with a named disease, and there is none."
            )
        cautions.append(
            f"{count} diseased patients cannot show a sensitivity of {policy.sensitivity:.0%}."
        )
    return updated(
        manifest, at_tolerance(manifest, policy, trade.tolerance_for(policy.sensitivity))
    )


def _no_looser(changes: Changes, old: Manifest, new: Manifest) -> Changes:
    """Each old threshold, carried over to the new scale of its probability, is a floor."""

    def carried(name: str, answer: str) -> float:
        before, after = old.thresholds[name], new.thresholds[name]
        sign = 1 if answer == "present" else -1
        raw = (sign * logit(getattr(before, answer)) - before.bias) / before.scale
        return float(expit(sign * (raw * after.scale + after.bias)))

    # A doubt about an urgent lesion stops clearing too.
    urgent = (name for name, label in new.vocabulary.lesions.items() if label.priority == "urgent")
    changes = {name: {"absent": new.thresholds[name].absent} for name in urgent} | changes
    return {
        name: {answer: max(value, carried(name, answer)) for answer, value in change.items()}
        for name, change in changes.items()
    }
