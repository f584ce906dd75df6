"""All that a report says, as one record: `report.json`."""

from collections import defaultdict
from typing import Any

import numpy as np
from pydantic import BaseModel

from maculens.bundle.manifest import Manifest
from maculens.validation import measures
from maculens.validation.measures import Answers, LabelOutcomes, MapFigures, SourceFigures
from maculens.validation.policy import Policy
from maculens.validation.predictions import Predictions
from maculens.validation.statistics import RiskCoverage
from maculens.validation.thresholds import TOLERANCES, sparing
from maculens.validation.visits import (
    SENSITIVITIES,
    OperatingPoint,
    Screening,
    TradeOff,
    Visits,
    point_of,
    visits_of,
)


class OperatingPoints(BaseModel):
    prevalence: float
    current: OperatingPoint
    choices: list[OperatingPoint]
    curve: list[tuple[float, float]]
    """Referrals and misses."""


class Figures(BaseModel):
    model: dict[str, Any]
    split: str
    patients: Screening
    eyes: Screening
    operating_points: OperatingPoints | None
    """None without both diseased and healthy patients."""
    sources: dict[str, SourceFigures]
    maps: dict[str, MapFigures]
    uncertainty: dict[str, RiskCoverage]
    source_labels: dict[str, LabelOutcomes]

    def headline(self) -> dict[str, Any]:
        """The few figures that a manifest carries, and /v1/models shows."""
        sources = {
            name: {
                "images": source.images,
                "auc": {n: f.auc for n, f in source.findings.items() if f.auc is not None},
                "auc_of_read": {n: f.auc_of_read for n, f in source.findings.items() if f.interval},
                "cleared": {group: cleared.rate for group, cleared in source.cleared.items()},
            }
            | ({"accuracy": d.before_referral.accuracy.rate} if (d := source.diagnosis) else {})
            for name, source in self.sources.items()
        }
        return {"split": self.split, "sources": sources, **self.model_dump(include={"maps"})}


def measure(
    seen: Predictions, answers: Answers, manifest: Manifest, split: str, prevalence: float | None
) -> Figures:
    vocabulary, analyses = manifest.vocabulary, answers.analyses.tolist()
    sources = np.array([case.source for case in seen.cases])
    parts = {name: answers[sources == name] for name in sorted(set(sources.tolist()))}
    labelled = defaultdict(list)
    for case, analysis in zip(seen.cases, analyses, strict=True):
        labelled[case.source_label].append(analysis)
    patients = visits_of(seen, analyses, manifest, "patients")
    return Figures(
        model=manifest.model_dump(include={"name", "version", "checksums"}),
        split=split,
        patients=patients.screening(),
        eyes=visits_of(seen, analyses, manifest, "eyes").screening(),
        operating_points=_operating_points(seen, manifest, patients, prevalence),
        sources={
            n: measures.of_source(p, vocabulary) for n, p in ({"all": answers} | parts).items()
        },
        maps=measures.of_maps(seen, manifest, answers.read),
        uncertainty=measures.uncertainty(answers, vocabulary),
        source_labels={name: measures.of_label(labelled[name]) for name in sorted(labelled)},
    )


def _operating_points(
    seen: Predictions, manifest: Manifest, patients: Visits, prevalence: float | None
) -> OperatingPoints | None:
    diseased, healthy = patients.diseased.sum(), patients.healthy.sum()
    if not diseased or not healthy:
        return None
    share = prevalence or round(float(diseased / (diseased + healthy)), 3)
    policy = Policy.model_validate(manifest.calibration.get("policy", {}))
    trade = TradeOff(seen, manifest, sparing(manifest, seen.labels, policy))
    along = [trade.point(tolerance, share) for tolerance in TOLERANCES[::5]]
    return OperatingPoints(
        prevalence=share,
        current=point_of(patients, patients.referred, patients.retake, share),
        choices=[trade.point(trade.tolerance_for(each), share, each) for each in SENSITIVITIES],
        curve=list(dict.fromkeys((point.referrals, point.misses) for point in along)),
    )
