"""Validation figures during a run, so that a bad one can be stopped early."""

import numpy as np
import torch

from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case
from maculens.validation.statistics import auc
from maculens_training.data.batches import chances_of
from maculens_training.model.network import Network

SAMPLE = 700  # images: more would take a noticeable share of an epoch on a CPU
CHUNK = 4


@torch.no_grad()
def logits_of(network: Network, cases: list[Case]) -> tuple[Scores, Scores]:
    """Logits and map logits, without dropout. Exclusive classes give log-probabilities."""
    device, steps = next(network.parameters()).device, network.recipe.preprocessing
    outputs = []
    for start in range(0, len(cases), CHUNK):
        pixels = np.array([case.prepared(steps).pixels for case in cases[start : start + CHUNK]])
        outputs.append(network.eval()(network.normaliser(torch.tensor(pixels, device=device))))
    logits, cells = (torch.cat(part).cpu() for part in zip(*outputs, strict=True))
    if count := network.recipe.vocabulary.exclusive_count:
        logits[:, :count] = logits[:, :count].log_softmax(1)
    return logits.numpy(), cells.numpy()


def validation_lines(network: Network, cases: list[Case]) -> list[str]:
    """The AUC of each finding in each source, on a fixed sample that favours the rare labels."""
    if not cases:
        return []
    chances, count = chances_of(cases, network.recipe), min(SAMPLE, len(cases))
    cases = [cases[i] for i in np.random.default_rng(0).choice(len(cases), count, False, chances)]
    logits, labels = logits_of(network, cases)[0], np.array([case.labels for case in cases])
    sources, lines = np.array([case.source for case in cases]), []
    for source in np.unique(sources):
        figures = []
        for index, name in enumerate(network.recipe.vocabulary.findings):
            known = (sources == source) & ~np.isnan(labels[:, index])
            if (value := auc(labels[known, index] == 1, logits[known, index])) is not None:
                figures.append(f"{name} {value:.3f}")
        if figures:
            lines.append(f"  {source}: {', '.join(figures)}")
    return lines
