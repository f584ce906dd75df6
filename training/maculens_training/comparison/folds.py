"""One recipe, trained once for each fold, and scored on what each run left out."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case
from maculens.validation.statistics import auc
from maculens_training.data.targets import with_assumptions
from maculens_training.model.loop import fit
from maculens_training.model.monitoring import logits_of
from maculens_training.model.network import Network
from maculens_training.model.processes import own_process
from maculens_training.recipes.schema import Recipe

HELD_OUT = "held out"
FALSE_RATES = np.linspace(0, 1, 101)
Fold = dict[str, dict[str, dict[str, Any]]]
"""For each set of images and each measure: its `auc` and `roc`."""


def cross_validate(
    recipe: Recipe, cases: list[Case], others: list[Case], folds: dict[str, int], out: Path
) -> list[Fold]:
    """`folds` has each patient's."""
    results = []
    for fold in sorted(set(folds.values())):
        training = [with_assumptions(c, recipe) for c in cases if folds[c.patient] != fold]
        left_out = [case for case in cases if folds[case.patient] == fold]
        network = fit(recipe, training, out).network
        results.append({HELD_OUT: score(network, left_out, {})})
        for source in sorted({case.source for case in others}):
            part = [case for case in others if case.source == source]
            results[-1][source] = score(network, part, recipe.merged_lesions)
    return results


def score(
    network: Network, cases: list[Case], merged: dict[str, tuple[str, ...]]
) -> dict[str, dict[str, Any]]:
    """Each finding, and each map that has masks. A merged lesion is the highest of its parts."""
    steps = network.recipe.preprocessing
    outputs = logits_of(network.to(own_process().device), cases)
    names, mapped = list(network.recipe.vocabulary.findings), network.head.mapped
    groups = {n: (n,) for n in names if not any(n in parts for parts in merged.values())} | merged
    pairs: dict[str, list[tuple[Scores, Scores]]] = {}
    for case, logits, cells in zip(cases, *outputs, strict=True):
        for name, parts in groups.items():
            if columns := [names.index(part) for part in parts if part in names]:
                truth = np.fmax.reduce(case.labels[columns], keepdims=True)
                pairs.setdefault(name, []).append((truth, logits[columns].max(0, keepdims=True)))
            if outlined := [p for p in parts if p in case.masks and p in mapped]:
                rows = round((cells.shape[1] * steps.height / steps.width) ** 0.5)
                size = (cells.shape[1] // rows, rows)
                box = case.prepared(steps).box
                touched = np.max([case.mask(p, size, box).ravel() > 0 for p in outlined], 0)
                values = cells[[mapped.index(part) for part in parts]].max(0)
                pairs.setdefault(f"{name} map", []).append((touched * 1.0, values))
    curves = {name: _curve(*map(np.concatenate, zip(*p, strict=True))) for name, p in pairs.items()}
    return {name: curve for name, curve in curves.items() if curve}


def _curve(labels: Scores, scores: Scores) -> dict[str, Any] | None:
    known = ~np.isnan(labels)
    truth, scores = labels[known] == 1, scores[known]
    if truth.all() or not truth.any():
        return None
    false, true, _ = roc_curve(truth, scores)
    return {"auc": auc(truth, scores), "roc": np.interp(FALSE_RATES, false, true).round(4).tolist()}
