"""The report's figures. A refused image counts as the worst answer that it could have had."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.metrics import roc_curve

from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, Vocabulary
from maculens.datasets.truth import eye_groups
from maculens.documents.maps import read_levels
from maculens.imaging.preparation import Box
from maculens.validation import statistics
from maculens.validation.readings import Reading
from maculens.validation.statistics import Flags, rate, share

Figures = dict[str, Any]


class Sample:
    """Readings as arrays of images by findings."""

    def __init__(self, readings: list[Reading], vocabulary: Vocabulary) -> None:
        self.readings, self.vocabulary = readings, vocabulary
        self.names = list(vocabulary.findings)
        self.labels = np.array([reading.case.labels for reading in readings])
        self.truth, self.known = self.labels == 1, ~np.isnan(self.labels)
        self.groups = eye_groups(self.labels, vocabulary)
        self.patients = np.array([reading.case.patient for reading in readings])
        self.read = np.array([reading.analysis.status == "ok" for reading in readings])
        self.cleared = np.array([not reading.analysis.referral.required for reading in readings])
        self.probability = self.field("probability", ~self.truth * 1.0)
        self.present = self.field("present", ~self.truth)
        self.uncertain = self.field("uncertain", np.ones_like(self.truth))
        if rivals := vocabulary.rivals:
            self.uncertain[:, :rivals] = self.uncertain[:, :rivals].any(1, keepdims=True)

    def field(self, name: str, refused: Any) -> Any:
        return np.array(
            [
                [getattr(f, name) for f in reading.analysis.findings.values()] or fallback
                for reading, fallback in zip(self.readings, refused, strict=True)
            ]
        )


def measure(readings: list[Reading], vocabulary: Vocabulary) -> Figures:
    def grouped(key: str) -> dict[str, list[Reading]]:
        values = sorted({getattr(reading.case, key) for reading in readings})
        return {v: [r for r in readings if getattr(r.case, key) == v] for v in values}

    sources = {"all": readings} | grouped("source")
    return {
        "sources": {name: _source(Sample(part, vocabulary)) for name, part in sources.items()},
        "maps": _maps(readings),
        "uncertainty": _uncertainty(Sample(readings, vocabulary)),
        "source_labels": {name: _outcomes(part) for name, part in grouped("source_label").items()},
    }


def _source(sample: Sample) -> Figures:
    figures = {
        "images": len(sample.readings),
        "patients": len(set(sample.patients)),
        "refused": rate(~sample.read),
        "cleared": {name: rate(sample.cleared[group]) for name, group in sample.groups.items()},
        "supported": _supported(sample),
        "findings": {name: _finding(sample, index) for index, name in enumerate(sample.names)},
    }
    if sample.vocabulary.exclusive:
        figures["diagnosis"] = _diagnosis(sample)
    return figures


def _finding(sample: Sample, index: int) -> Figures:
    known, truth = sample.known[:, index], sample.truth[:, index]
    probability, present = sample.probability[:, index], sample.present[:, index]
    kept, read = known & ~sample.uncertain[:, index], known & sample.read
    diseased = known & (truth | sample.groups["abnormal"])
    hidden = np.array([reading.hidden[index] for reading in sample.readings])
    figures = statistics.auc_with_interval(
        truth[known], probability[known], sample.patients[known].tolist()
    )
    roc = roc_curve(truth[known], probability[known])[:2] if figures["auc"] is not None else []
    return figures | {
        "auc_of_read": statistics.auc(truth[read], probability[read]),
        "auc_against_diseased": statistics.auc(truth[diseased], probability[diseased]),
        "auc_retina_hidden": statistics.auc(truth[known], hidden[known]),
        "roc": np.round(roc, 4).tolist(),
        "before_referral": statistics.classification(truth[known], present[known]),
        "after_referral": statistics.classification(truth[kept], present[kept]),
        "calibration": statistics.reliability(truth[read], probability[read]),
    }


def _diagnosis(sample: Sample) -> Figures:
    count = sample.vocabulary.rivals
    known, truth = sample.known[:, 0], sample.truth[:, :count].argmax(1)
    said = np.where(sample.read, sample.present[:, :count].argmax(1), count)  # last: refused
    hidden = np.array([reading.hidden[:count].argmax() for reading in sample.readings])

    def summary(rows: Flags) -> Figures:
        confusion = np.zeros((count, count + 1), int)
        np.add.at(confusion, (truth[rows], said[rows]), 1)
        return {"accuracy": rate((said == truth)[rows]), "confusion": confusion.tolist()}

    read = known & sample.read
    return {
        "before_referral": summary(known),
        "after_referral": summary(known & ~sample.uncertain[:, 0]),
        "referred": rate(sample.uncertain[known, 0]),
        "accuracy_retina_hidden": rate((hidden == truth)[known]),
        "commonest_class": share(np.bincount(truth[known], minlength=1).max(), known.sum()),
        "calibration": statistics.reliability(
            (said == truth)[read], sample.probability[read, :count].max(1)
        ),
    }


def _supported(sample: Sample) -> Figures:
    """How often a named lesion supports a diagnosis of disease."""
    diagnoses = [reading.analysis.diagnosis for reading in sample.readings]
    return rate(np.array([bool(d.supported_by) for d in diagnoses if d and d.label != NORMAL]))


def _uncertainty(sample: Sample) -> Figures:
    """Three ways to rank the same class answers by trust."""
    count = len(sample.vocabulary.classes)
    answers = sample.known & sample.read[:, None] & (np.arange(len(sample.names)) < count)
    if sample.vocabulary.exclusive:
        answers &= sample.present
    present = sample.present[answers]
    plain = np.array([reading.plain for reading in sample.readings])[answers]
    low, high = sample.field("interval", np.zeros((*sample.labels.shape, 2)))[answers].T

    def support(if_present: Scores, if_absent: Scores) -> Figures:
        trust = np.where(present, if_present, 1 - if_absent)
        return statistics.risk_coverage(present == sample.truth[answers], trust)

    median = sample.probability[answers]
    return {
        "single_pass": support(plain, plain),
        "median": support(median, median),
        "interval": support(low, high),
    }


def mask_cells(path: Path, size: tuple[int, int], box: Box) -> Flags:
    """For each cell of a map, row by row: whether any of the mask falls in it."""
    with Image.open(path) as mask:
        return np.asarray(mask.convert("F").resize(size, Image.Resampling.BOX, box)).ravel() > 0


def _maps(readings: list[Reading]) -> Figures:
    """Each served 8-bit map against its mask."""
    scored: dict[str, list[tuple[Flags, Scores]]] = {}
    masked = Counter(name for reading in readings for name in reading.case.masks)
    for reading in readings:
        for name, path in reading.case.masks.items():
            finding = reading.analysis.lesions.get(name)
            if finding and finding.map:
                levels = read_levels(finding.map)
                touched = mask_cells(path, levels.size, finding.map.box)
                scored.setdefault(name, []).append((touched, np.asarray(levels).ravel()))
    return {
        name: {
            "images": masked[name],
            "auc": statistics.auc(*(np.concatenate(part) for part in zip(*pairs, strict=True))),
            "peak_on_lesion": share(sum(truth[v.argmax()] for truth, v in pairs), masked[name]),
        }
        for name, pairs in sorted(scored.items())
    }


def _outcomes(readings: list[Reading]) -> Figures:
    analyses = [reading.analysis for reading in readings]
    return {
        "images": len(analyses),
        "cleared": sum(not analysis.referral.required for analysis in analyses),
        "urgent": sum(analysis.referral.priority == "urgent" for analysis in analyses),
        "answers": dict(Counter(a.diagnosis.label if a.diagnosis else a.status for a in analyses)),
    }
