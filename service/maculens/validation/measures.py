"""The report's figures. A refused image is not cleared, and otherwise counts as a wrong answer."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from sklearn.metrics import cohen_kappa_score, confusion_matrix, roc_curve

from maculens.analysis.decisions import Flags
from maculens.analysis.results import Analysis
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.bundle.vocabulary import NORMAL, Scale, Vocabulary
from maculens.datasets.truth import eye_groups
from maculens.validation import statistics
from maculens.validation.predictions import Predictions
from maculens.validation.statistics import (
    Classification,
    Rate,
    Reliability,
    RiskCoverage,
    auc,
    share,
)


class FindingFigures(BaseModel):
    positives: int
    negatives: int
    auc: float | None
    """With a refused image as the worst score. The other AUCs leave it out."""
    auc_of_read: float | None
    interval: tuple[float, float] | None
    auc_against_diseased: float | None
    auc_retina_hidden: float | None
    roc: list[list[float]]
    before_referral: Classification
    after_referral: Classification
    calibration: Reliability


class Accuracy(BaseModel):
    accuracy: Rate
    confusion: list[list[int]]


class DiagnosisFigures(BaseModel):
    before_referral: Accuracy
    after_referral: Accuracy
    referred: Rate
    accuracy_retina_hidden: Rate
    commonest_class: float | None
    calibration: Reliability


class SourceFigures(BaseModel):
    images: int
    patients: int
    refused: Rate
    cleared: dict[str, Rate]
    supported: Rate
    """How often a named lesion supports a diagnosis of disease."""
    findings: dict[str, FindingFigures]
    diagnosis: DiagnosisFigures | None
    kappa: dict[str, float]
    """For each scale, quadratically weighted, among the images that were read."""


class MapFigures(BaseModel):
    images: int
    auc: float | None
    peak_on_lesion: float | None


class LabelOutcomes(BaseModel):
    images: int
    cleared: int
    urgent: int
    answers: dict[str, int]


@dataclass(frozen=True)
class Answers:
    """Arrays whose first axis is the images, and whose second, if any, the findings."""

    analyses: NDArray[Any]
    patients: NDArray[np.str_]
    truth: Flags
    known: Flags
    groups: NDArray[Any]
    read: Flags
    probability: Scores
    interval: Scores
    present: Flags
    uncertain: Flags
    plain: Scores
    hidden: Scores

    def __getitem__(self, rows: Flags) -> "Answers":
        return Answers(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def cleared(self) -> Flags:
        return np.array([not analysis.referral.required for analysis in self.analyses], bool)

    def rate(self, events: Flags, rows: Flags | slice = slice(None)) -> Rate:
        return statistics.rate(events[rows], self.patients[rows])


def answers_of(seen: Predictions, manifest: Manifest, hidden: Scores | None = None) -> Answers:
    vocabulary, analyses, truth = manifest.vocabulary, seen.analyses(manifest), seen.labels == 1
    held = np.empty(len(analyses), object)
    held[:] = analyses

    def column(name: str, if_refused: NDArray[Any]) -> Any:
        rows = ([getattr(f, name) for f in each.findings.values()] for each in analyses)
        return np.array([row or worst for row, worst in zip(rows, if_refused, strict=True)])

    uncertain = column("uncertain", np.ones_like(truth))
    if count := vocabulary.exclusive_count:
        uncertain[:, :count] = uncertain[:, :count].any(1, keepdims=True)
    groups = eye_groups(seen.cases, vocabulary)
    return Answers(
        analyses=held,
        patients=seen.patients,
        truth=truth,
        known=~np.isnan(seen.labels),
        groups=np.array([*zip(*groups.values(), strict=True)], [(name, bool) for name in groups]),
        read=np.array([analysis.status == "ok" for analysis in analyses]),
        probability=column("probability", ~truth * 1.0),
        interval=column("interval", np.zeros((*truth.shape, 2))),
        present=column("present", ~truth),
        uncertain=uncertain,
        plain=to_probabilities(seen.plain, manifest),
        hidden=to_probabilities(seen.plain * np.nan if hidden is None else hidden, manifest),
    )


def of_source(answers: Answers, vocabulary: Vocabulary) -> SourceFigures:
    diagnoses = [each.diagnosis for each in answers.analyses]
    diseased = np.array([bool(d and d.label != NORMAL) for d in diagnoses])
    kappas = {n: _kappa(answers, n, scale, vocabulary) for n, scale in vocabulary.scales.items()}
    cleared = answers.cleared
    return SourceFigures(
        images=len(answers.read),
        patients=len(set(answers.patients)),
        refused=answers.rate(~answers.read),
        cleared={
            n: answers.rate(cleared, answers.groups[n]) for n in answers.groups.dtype.names or ()
        },
        supported=answers.rate(np.array([bool(d and d.supported_by) for d in diagnoses]), diseased),
        findings={name: _finding(answers, i) for i, name in enumerate(vocabulary.findings)},
        diagnosis=_diagnosis(answers, vocabulary.exclusive_count) if vocabulary.exclusive else None,
        kappa={name: value for name, value in kappas.items() if value is not None},
    )


def _finding(answers: Answers, index: int) -> FindingFigures:
    known, truth = answers.known[:, index], answers.truth[:, index]
    probability, present = answers.probability[:, index], answers.present[:, index]
    hidden = answers.hidden[:, index]
    kept, read = known & ~answers.uncertain[:, index], known & answers.read
    diseased, tried = read & (truth | answers.groups["abnormal"]), known & ~np.isnan(hidden)
    pair = truth[read], probability[read]
    value = auc(*pair)
    return FindingFigures(
        positives=truth.sum(),
        negatives=(known & ~truth).sum(),
        auc=auc(truth[known], probability[known]),
        interval=None if value is None else statistics.auc_interval(*pair, answers.patients[read]),
        auc_of_read=value,
        auc_against_diseased=auc(truth[diseased], probability[diseased]),
        auc_retina_hidden=auc(truth[tried], hidden[tried]),
        roc=[] if value is None else np.round(roc_curve(*pair)[:2], 4).tolist(),
        before_referral=statistics.classification(truth[known], present[known]),
        after_referral=statistics.classification(truth[kept], present[kept]),
        calibration=statistics.reliability(truth[read], probability[read]),
    )


def _diagnosis(answers: Answers, count: int) -> DiagnosisFigures:
    known = np.asarray(answers.known[:, :count].all(1))
    truth = answers.truth[:, :count].argmax(1)
    said = np.where(answers.read, answers.present[:, :count].argmax(1), count)  # last: refused

    def accuracy(rows: Flags) -> Accuracy:
        table = np.zeros((count + 1,) * 2, int)
        if rows.any():
            table = confusion_matrix(truth[rows], said[rows], labels=range(count + 1))
        return Accuracy(accuracy=answers.rate(said == truth, rows), confusion=table[:-1].tolist())

    read, tried = known & answers.read, known & ~np.isnan(answers.hidden[:, 0])
    return DiagnosisFigures(
        before_referral=accuracy(known),
        after_referral=accuracy(known & ~answers.uncertain[:, 0]),
        referred=answers.rate(answers.uncertain[:, 0], known),
        accuracy_retina_hidden=answers.rate(answers.hidden[:, :count].argmax(1) == truth, tried),
        commonest_class=share(np.bincount(truth[known], minlength=1).max(), known.sum()),
        calibration=statistics.reliability(
            (said == truth)[read], answers.probability[read, :count].max(1)
        ),
    )


def _kappa(answers: Answers, name: str, scale: Scale, vocabulary: Vocabulary) -> float | None:
    columns = [list(vocabulary.findings).index(step) for step in scale.steps]
    # A table may leave one step blank for the grade just below it, as with mild retinopathy.
    rows = answers.read & answers.known[:, columns[0]] & answers.known[:, columns[-1]]
    truth = answers.truth[rows][:, columns].sum(1)
    if len(set(truth)) < 2:
        return None
    said = [analysis.grades[name].value for analysis in answers.analyses[rows]]
    grades = range(len(scale.grades))
    return round(float(cohen_kappa_score(truth, said, labels=grades, weights="quadratic")), 4)


def uncertainty(answers: Answers, vocabulary: Vocabulary) -> dict[str, RiskCoverage]:
    """Three ways to rank the same class answers by trust."""
    is_class = np.arange(answers.truth.shape[1]) < len(vocabulary.classes)
    given = answers.known & answers.read[:, None] & is_class
    if vocabulary.exclusive:
        given &= answers.present
    present = answers.present[given]

    def ranked(if_present: Scores, if_absent: Scores) -> RiskCoverage:
        trust = np.where(present, if_present, 1 - if_absent)
        return statistics.risk_coverage(present == answers.truth[given], trust)

    plain, median = answers.plain[given], answers.probability[given]
    return {
        "single_pass": ranked(plain, plain),
        "median": ranked(median, median),
        "interval": ranked(*answers.interval[given].T),
    }


def of_maps(seen: Predictions, manifest: Manifest, read: Flags) -> dict[str, MapFigures]:
    """Each served 8-bit map against its mask. A cell that the mask touches is lesion."""
    figures = {}
    for place, name in enumerate(manifest.maps):
        masked = [row for row, case in enumerate(seen.cases) if name in case.masks]
        if scored := [row for row in masked if read[row]]:
            levels = seen.maps[scored, place]
            size = (levels.shape[2], levels.shape[1])
            touched = np.array(
                [seen.cases[r].mask(name, size, tuple(seen.boxes[r])) > 0 for r in scored]
            )
            peaks = sum(
                cells.flat[each.argmax()] for cells, each in zip(touched, levels, strict=True)
            )
            figures[name] = MapFigures(
                images=len(masked),
                auc=auc(touched.ravel(), levels.ravel() / 255),
                peak_on_lesion=share(peaks, len(masked)),
            )
    return figures


def of_label(analyses: list[Analysis]) -> LabelOutcomes:
    return LabelOutcomes(
        images=len(analyses),
        cleared=sum(not analysis.referral.required for analysis in analyses),
        urgent=sum(analysis.referral.action == "urgent" for analysis in analyses),
        answers=Counter(a.diagnosis.label if a.diagnosis else a.status for a in analyses),
    )
