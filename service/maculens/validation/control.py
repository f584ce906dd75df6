"""The hidden-retina control: what a model can tell from all that should say nothing of disease."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores
from maculens.datasets.artefacts import NO_DEADLINE, Deadline, fingerprint, tabulate
from maculens.datasets.cases import Case
from maculens.imaging.header import Modality
from maculens.imaging.source import Pixels
from maculens.validation.predictions import graphs_name

MOST = 1000  # images: more would only double the cost of a large evaluation


def hidden_logits(
    bundle: Bundle, cases: list[Case], folder: Path, deadline: Deadline = NO_DEADLINE
) -> Scores:
    """One pass on each image with its retina hidden, past the gate. NaN for those left out."""
    manifest = bundle.manifest
    chosen = np.sort(np.random.default_rng(0).permutation(len(cases))[:MOST])
    sample = [cases[index] for index in chosen]

    def work(case: Case) -> dict[str, Scores]:
        prepared = case.prepared(manifest.preprocessing)
        hidden = replace(prepared, pixels=hide_retina(prepared.pixels, manifest.modality))
        return {"logits": bundle.plain_logits(bundle.encode(hidden))}

    name = fingerprint(graphs_name(manifest), [case.content for case in sample])
    logits = np.full((len(cases), len(manifest.vocabulary.findings)), np.nan)
    logits[chosen] = tabulate(folder / f"control-{name}.npz", sample, work, "Control", deadline)[
        "logits"
    ]
    return logits


def hide_retina(pixels: Pixels, modality: Modality) -> Pixels:
    """Leave only the border, symbols and background noise."""
    hidden = pixels.copy()
    if modality == "fundus":
        lit = (pixels[..., 0] > 16).astype(np.uint8)
        outlines = cv2.findContours(lit, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        filled = cv2.drawContours(lit, outlines, -1, (1,), cv2.FILLED)
        inside = cv2.erode(filled, np.ones((7, 7), np.uint8), borderValue=(0,))
        hidden[inside > 0] = cv2.mean(pixels, inside)[:3]
        return hidden
    # Thin symbols vanish in the blur; the retina and the choroid under it stay bright.
    smooth = cv2.GaussianBlur(pixels, (0, 0), 6)
    low, high = np.percentile(smooth, (30, 99))
    tissue = smooth > low + 0.2 * (high - low)
    rows = np.convolve(tissue.mean(1) > 0.02, np.ones(17), "same") > 0
    noise = pixels[smooth <= low]
    hidden[rows] = np.random.default_rng(0).choice(noise, (int(rows.sum()), pixels.shape[1]))
    return hidden
