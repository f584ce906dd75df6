"""The decision table: from the passes' probabilities to findings, a diagnosis and grades.

The rules work on arrays whose last axis is the findings, so that calibration runs this same code
over thousands of stored images at once.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maculens.analysis import wording
from maculens.analysis.results import Diagnosis, Finding, Grade
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, OTHER, Vocabulary

Flags = NDArray[np.bool_]
Findings = dict[str, Finding]


class Spread(NamedTuple):
    """Rounded as it is reported, so that a reader who redoes a comparison agrees with it."""

    low: Scores
    median: Scores
    high: Scores


class Decisions(NamedTuple):
    present: Flags
    confidence: Scores
    threshold: Scores
    uncertain: Flags


def spread_of(probabilities: Scores, manifest: Manifest) -> Spread:
    """The calibrated passes' median, and the ends at which the bundle takes its confidence."""
    sampling = manifest.sampling
    shares = (sampling.caution, 0.5, 1 - sampling.caution)
    return Spread(*_quantiles(probabilities[..., : sampling.passes, :], shares))


def decide(spread: Spread, manifest: Manifest) -> Decisions:
    vocabulary = manifest.vocabulary
    stored = [manifest.thresholds[name] for name in vocabulary.findings]
    cutoffs, if_present, if_absent = np.array([(t.cutoff, t.present, t.absent) for t in stored]).T
    present = spread.median >= cutoffs
    if count := vocabulary.exclusive_count:
        present[..., :count] = np.eye(count, dtype=bool)[spread.median[..., :count].argmax(-1)]
    confidence = np.where(present, spread.low, (1 - spread.high).round(4))
    threshold: Scores = present * if_present + ~present * if_absent
    return Decisions(present, confidence, threshold, confidence < threshold)


def concerns(present: Flags, uncertain: Flags, vocabulary: Vocabulary) -> tuple[Flags, Flags]:
    """The referable findings that are present, and the doubts that count. Either stops clearing."""
    labels = vocabulary.findings
    referable = np.array([label.referable for label in labels.values()])
    diseases = referable & [name != NORMAL for name in labels]
    grave = [name in vocabulary.classes or labels[name].priority == "urgent" for name in labels]
    return present & diseases, uncertain & referable & (present | grave)


def decide_findings(
    probabilities: Scores, manifest: Manifest, *, passes: int, histograms: bool = False
) -> Findings:
    """Decide on the calibrated passes, and describe the spread of the first `passes`."""
    vocabulary, spread = manifest.vocabulary, spread_of(probabilities, manifest)
    intervals = _quantiles(probabilities[:passes], (0.05, 0.95)).T
    columns = (spread.median, intervals, *decide(spread, manifest))
    rows = zip(vocabulary.findings.items(), *(column.tolist() for column in columns), strict=True)
    findings = {}
    for index, ((name, label), median, interval, present, confidence, limit, unsure) in enumerate(
        rows
    ):
        counts = np.histogram(probabilities[:passes, index], 20, (0, 1))[0] if histograms else None
        findings[name] = Finding(
            display=label.display,
            probability=median,
            interval=interval,
            cutoff=None if index < vocabulary.exclusive_count else manifest.thresholds[name].cutoff,
            present=present,
            confidence=confidence,
            threshold=limit,
            uncertain=unsure,
            refer=label.referable and (unsure or (present and name != NORMAL)),
            histogram=None if counts is None else counts.tolist(),
        )
    return findings


def _quantiles(passes: Scores, shares: tuple[float, ...]) -> Scores:
    """Over the last axis but one. `np.quantile` takes five times as long on one image."""
    ordered, found = np.sort(passes, axis=-2), []
    for place in (share * (passes.shape[-2] - 1) for share in shares):
        below, above = ordered[..., math.floor(place), :], ordered[..., math.ceil(place), :]
        found.append(below + (above - below) * np.float64(place % 1))
    return np.array(found).round(4)


def leading_class(findings: Findings, vocabulary: Vocabulary) -> str:
    """The likeliest class: present before absent, named before `other`, sure before possible."""

    def rank(name: str) -> tuple[bool, bool, bool, float]:
        finding = findings[name]
        named = finding.present and not vocabulary.classes[name].catch_all
        return finding.present, named, named and not finding.uncertain, finding.probability

    return max(vocabulary.classes, key=rank)


def diagnose(findings: Findings, vocabulary: Vocabulary) -> Diagnosis:
    name = leading_class(findings, vocabulary)
    finding, label = findings[name], vocabulary.classes[name]
    if name == NORMAL or not finding.present:
        lesions = any(findings[lesion].present for lesion in vocabulary.lesions)
        unsure = any(findings[each].uncertain for each in vocabulary.classes)
        return Diagnosis(
            label=NORMAL,
            display=wording.NO_DISEASE_NAMED if lesions or unsure else wording.NOTHING_FOUND,
            probability=finding.probability
            if finding.present
            else round(1 - finding.probability, 4),
            uncertain=unsure,
            supported_by=[],
        )
    words, unsure = wording.name_of(name, findings, vocabulary), finding.uncertain
    return Diagnosis(
        label=OTHER if label.catch_all else name,
        display=wording.possible(words) if unsure else words,
        probability=finding.probability,
        uncertain=unsure,
        supported_by=[sign for sign in label.signs if findings[sign].present],
    )


def grade(findings: Findings, vocabulary: Vocabulary) -> dict[str, Grade]:
    """Each scale's highest step that is present."""
    grades = {}
    for name, scale in vocabulary.scales.items():
        steps = [findings[step] for step in scale.steps]
        value = max((n for n, step in enumerate(steps, 1) if step.present), default=0)
        unsure = any(step.uncertain for step in steps[max(value - 1, 0) :])
        grades[name] = Grade(
            display=scale.display, value=value, name=scale.grades[value], uncertain=unsure
        )
    return grades
