"""Labelled images read by the service, and read again for the comparisons that need the bundle."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter
from rich.progress import track
from scipy.ndimage import binary_erosion, binary_fill_holes

from maculens.analysis.results import Analysis, Options
from maculens.analyzer import Analyzer
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.bundle.vocabulary import Modality
from maculens.datasets.cases import Case
from maculens.imaging.preparation import Pixels, prepare


@dataclass(frozen=True)
class Reading:
    case: Case
    analysis: Analysis
    plain: Scores
    """Each finding's probability from one pass without dropout."""
    hidden: Scores
    """The same with the retina hidden, past the gate."""


def read_all(analyzer: Analyzer, bundle: Bundle, cases: list[Case]) -> list[Reading]:
    manifest = bundle.manifest
    readings = []
    for case in track(cases, "Evaluating"):
        pixels = prepare(case.picture(), manifest.preprocessing).pixels
        plain, hidden = (
            to_probabilities(bundle.plain_logits(bundle.encode(version)), manifest)
            for version in (pixels, hide_retina(pixels, manifest.modality))
        )
        readings.append(Reading(case, analyzer.read(case.opened(), Options()), plain, hidden))
    return readings


def hide_retina(pixels: Pixels, modality: Modality) -> Pixels:
    """Leave only what should say nothing of disease: the border, symbols and background noise."""
    width = pixels.shape[1]
    hidden = pixels.copy()
    if modality == "fundus":
        inside = binary_erosion(binary_fill_holes(pixels[..., 0] > 16), iterations=3)
        hidden[inside] = pixels[inside].sum(0) / max(inside.sum(), 1)
        return hidden
    # Thin symbols vanish in the blur; the retina and the choroid under it stay bright.
    smooth = np.asarray(Image.fromarray(pixels[..., 0]).filter(ImageFilter.GaussianBlur(6)))
    low, high = np.percentile(smooth, (30, 99))
    tissue = smooth > low + 0.2 * (high - low)
    rows = np.convolve(tissue.mean(1) > 0.02, np.ones(17), "same") > 0
    noise = pixels[smooth <= low]
    hidden[rows] = np.random.default_rng(0).choice(noise, (int(rows.sum()), width))
    return hidden
