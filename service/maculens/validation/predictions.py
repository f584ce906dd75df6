"""What a bundle says of labelled images, before any threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.progress import track

from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case, patient_weights
from maculens.imaging.preparation import prepare


@dataclass(frozen=True)
class Observations:
    labels: Scores
    """Images by findings."""
    logits: Scores
    """Images by passes by findings."""
    gate_scores: Scores
    weights: Scores

    def refused(self, manifest: Manifest) -> NDArray[np.bool_]:
        if not manifest.gate:
            return np.zeros(len(self.labels), bool)
        return np.asarray((self.gate_scores > [check.limit for check in manifest.gate]).any(1))


def observe(bundle: Bundle, cases: list[Case]) -> Observations:
    logits, gate_scores = [], []
    for case in track(cases, "Calibrating"):
        encoded = bundle.encode(prepare(case.picture(), bundle.manifest.preprocessing).pixels)
        logits.append(bundle.sample(encoded).logits)
        gate_scores.append(bundle.gate_scores(encoded))
    labels = np.array([case.labels for case in cases])
    return Observations(labels, np.array(logits), np.array(gate_scores), patient_weights(cases))
