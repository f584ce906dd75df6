"""One recipe, trained once for each fold, and scored on what each run left out."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import track
from sklearn.metrics import roc_curve

from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case
from maculens.datasets.splitting import patient_folds
from maculens.imaging.preparation import prepare
from maculens.validation.measures import mask_cells
from maculens.validation.statistics import auc
from maculens_training.model.loop import fit
from maculens_training.model.network import Network
from maculens_training.model.processes import own_place
from maculens_training.recipes.schema import Recipe

HELD_OUT = "held out"
FALSE_RATES = np.linspace(0, 1, 101)
Fold = dict[str, dict[str, dict[str, Any]]]
"""For each set of images and each measure: its `auc` and `roc`."""


def cross_validate(
    recipe: Recipe, cases: list[Case], others: list[Case], folds: int, out: Path
) -> list[Fold]:
    out.mkdir(parents=True, exist_ok=True)
    sides = patient_folds(cases, [tuple(case.labels == 1) for case in cases], folds)
    results = []
    for fold in range(folds):
        training = [case for case, side in zip(cases, sides, strict=True) if side != fold]
        left_out = [case for case, side in zip(cases, sides, strict=True) if side == fold]
        network = fit(recipe, training, out / f"fold-{fold + 1}.pt")
        results.append({HELD_OUT: score(network, left_out, {})})
        for source in sorted({case.source for case in others}):
            part = [case for case in others if case.source == source]
            results[-1][source] = score(network, part, recipe.merged_lesions)
    return results


@torch.no_grad()
def score(
    network: Network, cases: list[Case], merged: dict[str, tuple[str, ...]]
) -> dict[str, dict[str, Any]]:
    """Each finding, and each map that has masks. A merged lesion is the highest of its parts."""
    device, steps = own_place().device, network.recipe.preprocessing
    network.to(device)
    names, mapped = list(network.recipe.vocabulary.findings), network.head.mapped
    groups = {n: (n,) for n in names if not any(n in parts for parts in merged.values())} | merged
    pairs: dict[str, list[tuple[Scores, Scores]]] = {}
    for case in track(cases, "Scoring"):
        prepared = prepare(case.picture(), steps)
        outputs = network(network.normaliser(torch.tensor(prepared.pixels[None], device=device)))
        logits, cells = (output[0].cpu() for output in outputs)
        if rivals := network.recipe.vocabulary.rivals:
            logits[:rivals] = logits[:rivals].log_softmax(0)
        for name, parts in groups.items():
            if columns := [names.index(part) for part in parts if part in names]:
                truth = np.fmax.reduce(case.labels[columns], keepdims=True)
                pairs.setdefault(name, []).append((truth, logits[columns].amax(0, True).numpy()))
            if paths := [case.masks[p] for p in parts if p in case.masks and p in mapped]:
                rows = round((cells.shape[1] * steps.height / steps.width) ** 0.5)
                size = (cells.shape[1] // rows, rows)
                touched = np.max([mask_cells(path, size, prepared.box) for path in paths], 0)
                values = cells[[mapped.index(part) for part in parts]].amax(0).numpy()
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
