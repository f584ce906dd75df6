"""Dividing labelled images by patient, with each kind of eye shared out evenly."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from sklearn.model_selection import StratifiedGroupKFold

from maculens.datasets.cases import Case
from maculens.errors import LabelError

_FIFTHS = ("train", "train", "train", "val", "test")


def with_splits(
    cases: list[Case], kinds: Sequence[Hashable], twins: Sequence[tuple[int, int]]
) -> list[Case]:
    """Patients who share a picture count as one. Too few to divide are left with no split."""
    people = DisjointSet(case.patient for case in cases)
    for one, other in twins:
        people.merge(cases[one].patient, cases[other].patient)
    cases = [replace(case, patient=min(people.subset(case.patient))) for case in cases]
    if len({case.patient for case in cases}) < len(_FIFTHS):
        return cases
    folds = patient_folds(cases, kinds, len(_FIFTHS))
    return [replace(case, split=_FIFTHS[fold]) for case, fold in zip(cases, folds, strict=True)]


def patient_folds(cases: list[Case], kinds: Sequence[Hashable], count: int) -> NDArray[np.int64]:
    """Each image's fold. It does not depend on the order of the rows."""
    order = sorted(range(len(cases)), key=lambda index: (cases[index].patient, cases[index].image))
    patients = [cases[index].patient for index in order]
    numbers: dict[Hashable, int] = {}
    strata = np.array([numbers.setdefault(kinds[index], len(numbers)) for index in order])
    if len(set(patients)) < count:
        raise LabelError(f"There are too few patients to divide them {count} ways.")
    if np.bincount(strata).max() < count:  # no kind is common enough to be shared out
        strata[:] = 0
    folds = np.zeros(len(cases), np.int64)
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # that a rare kind cannot be in every fold
        for fold, (_, members) in enumerate(splitter.split(strata, strata, patients)):
            folds[np.array(order)[members]] = fold
    return folds
