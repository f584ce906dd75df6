"""Labelled images as patients and as eyes, judged by the service's own clearing rule."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel

from maculens.analysis.clearing import judge_eyes, judge_patient
from maculens.analysis.decisions import Flags, spread_of
from maculens.analysis.referral import ACTIONS
from maculens.analysis.results import Action, Analysis
from maculens.analysis.study import Instance
from maculens.bundle.manifest import Manifest
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.datasets.truth import eye_groups
from maculens.imaging.header import Laterality
from maculens.validation.policy import Policy
from maculens.validation.predictions import Predictions
from maculens.validation.statistics import Rate, rate
from maculens.validation.thresholds import TOLERANCES, at_tolerance, least_tolerances, updated

SENSITIVITIES = (0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.99)
Unit = Literal["patients", "eyes"]


class Outcomes(BaseModel):
    referred: Rate
    """Urgently, routinely or for review."""
    retake: Rate
    cleared: Rate


class Screening(BaseModel):
    everyone: Outcomes
    diseased: Outcomes
    healthy: Outcomes
    actions: dict[str, int]


class OperatingPoint(BaseModel):
    """For patients. The counts are for each 1,000, at the report's prevalence."""

    asked: float | None
    sensitivity: Rate
    healthy_cleared: Rate
    referrals: float
    retakes: float
    misses: float


@dataclass(frozen=True)
class Visits:
    """Each patient or eye: its images' places, its truth, and what is done with it."""

    members: list[list[int]]
    patients: list[str]
    diseased: Flags
    healthy: Flags
    actions: list[Action]

    @cached_property
    def referred(self) -> Flags:
        return np.isin(self.actions, ("urgent", "refer", "review"))

    @cached_property
    def retake(self) -> Flags:
        return np.isin(self.actions, ("retake",))

    def screening(self) -> Screening:
        def outcomes(rows: Flags) -> Outcomes:
            cleared, owners = ~self.referred & ~self.retake, np.array(self.patients)[rows]
            referred, retake, cleared_ = (
                rate(e[rows], owners) for e in (self.referred, self.retake, cleared)
            )
            return Outcomes(referred=referred, retake=retake, cleared=cleared_)

        return Screening(
            everyone=outcomes(np.ones_like(self.diseased)),
            diseased=outcomes(self.diseased),
            healthy=outcomes(self.healthy),
            actions={action: self.actions.count(action) for action in ACTIONS},
        )


def visits_of(
    seen: Predictions, analyses: list[Analysis], manifest: Manifest, unit: Unit
) -> Visits:
    """Only the eyes that the table has are expected. Images that name no eye count as one."""
    members = defaultdict(list)
    for index, case in enumerate(seen.cases):
        members[case.patient, case.eye if unit == "eyes" else ""].append(index)
    kind = "photograph" if manifest.modality == "fundus" else "b_scan"
    actions = []
    for places in members.values():
        sides: list[Laterality] = ["L" if seen.cases[n].eye == "L" else "R" for n in places]
        instances = [
            Instance(
                outcome="analysed",
                laterality=side,
                kind=kind,
                shows_macula=analyses[n].shows_macula is not False,
                result=analyses[n],
            )
            for n, side in zip(places, sides, strict=True)
        ]
        actions.append(judge_patient(instances, judge_eyes(instances, sides)).action)
    truth = eye_groups(seen.cases, manifest.vocabulary)
    return Visits(
        list(members.values()),
        [patient for patient, _ in members],
        np.array([truth["disease"][places].any() for places in members.values()]),
        np.array([truth["normal"][places].all() for places in members.values()]),
        actions,
    )


class TradeOff:
    """What each tolerance does with the patients."""

    def __init__(self, seen: Predictions, manifest: Manifest, policy: Policy) -> None:
        loosest = updated(manifest, at_tolerance(manifest, policy, TOLERANCES[-1]))
        self.visits = visits = visits_of(seen, seen.analyses(loosest), loosest, "patients")
        spread = spread_of(to_probabilities(seen.logits, manifest), manifest)
        images = np.where(
            seen.refused(manifest), -np.inf, least_tolerances(manifest, spread, policy)
        )
        least = [images[places].max() for places in visits.members]
        self._least: Scores = np.where(visits.referred, np.inf, least)

    def tolerance_for(self, sensitivity: float) -> float:
        """The greatest at which that share of the diseased patients is not cleared."""
        diseased = self.visits.diseased
        reached = [
            ((self._least > each) | self.visits.retake)[diseased].mean() >= sensitivity - 1e-9
            for each in TOLERANCES
        ]
        return float(TOLERANCES[reached].max(initial=TOLERANCES[0] - 1))

    def point(
        self, tolerance: float, prevalence: float, asked: float | None = None
    ) -> OperatingPoint:
        referred = self._least > tolerance
        return point_of(self.visits, referred, self.visits.retake & ~referred, prevalence, asked)


def point_of(
    visits: Visits, referred: Flags, retake: Flags, prevalence: float, asked: float | None = None
) -> OperatingPoint:
    def per_thousand(events: Flags, healthy: float = 1 - prevalence) -> float:
        shares = (
            prevalence * events[visits.diseased].mean(),
            healthy * events[visits.healthy].mean(),
        )
        return round(1000 * float(sum(shares)), 1)

    cleared = ~referred & ~retake
    return OperatingPoint(
        asked=asked,
        sensitivity=rate(~cleared[visits.diseased]),
        healthy_cleared=rate(cleared[visits.healthy]),
        referrals=per_thousand(referred),
        retakes=per_thousand(retake),
        misses=per_thousand(cleared, 0),
    )
