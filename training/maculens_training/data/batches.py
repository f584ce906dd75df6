"""Training batches: which images each step draws, and their augmented pixels."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from maculens.bundle.vocabulary import NORMAL
from maculens.datasets.cases import Case, patient_weights
from maculens.imaging.source import Pixels
from maculens_training.data.anomalies import beside_fovea, with_anomaly
from maculens_training.data.augmentation import augment
from maculens_training.data.crops import Masks, transplant
from maculens_training.recipes.schema import Recipe

CLEAN_SOURCES = 0.25  # of the images that crops are cut from: those with none of the lesions
RARE = 21  # images: a smaller group is drawn no more often than one of this size
COVERED = 96  # of 255: a pixel that a mask covers this much is lesion


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    crop_sources: Tensor
    """Whole images: crops are cut after normalisation, which depends on the whole."""
    crop_masks: Tensor
    crop_known: Tensor
    """For each source and outlined lesion: it has a mask, or is known to be absent."""


def chances_of(cases: list[Case], recipe: Recipe) -> NDArray[np.float64]:
    """Balance over patients, and then over each source's combinations of positive classes."""
    schedule, names = recipe.schedule, list(recipe.vocabulary.findings)
    positive = np.array([case.labels for case in cases]) > 0.5
    sources, source_of = np.unique([case.source for case in cases], return_inverse=True)
    groups = np.column_stack([source_of, positive[:, : len(recipe.vocabulary.classes)]])
    _, kinds = np.unique(groups, axis=0, return_inverse=True)
    weights = patient_weights(cases)
    weights /= np.bincount(kinds, weights).clip(min=RARE)[kinds] ** schedule.balance
    weights *= np.array([schedule.favour.get(source, 1) for source in sources])[source_of]
    weights *= np.where(positive, [schedule.favour.get(name, 1) for name in names], 1).max(1)
    return np.asarray(weights / weights.sum())


def outlined_lesions(cases: list[Case], recipe: Recipe) -> list[str]:
    outlined = {name for case in cases for name in case.masks}
    return [name for name in recipe.vocabulary.lesions if name in outlined]


class Batches(Dataset[Batch]):
    """One process's share of each step. The seed and the step decide it, so a run can resume."""

    def __init__(self, cases: list[Case], recipe: Recipe, rank: int = 0, ranks: int = 1) -> None:
        self.cases, self.recipe, self.rank, self.ranks = cases, recipe, rank, ranks
        self.names = list(recipe.vocabulary.findings)
        self.masked = [case for case in cases if case.masks]
        self.outlined = outlined_lesions(cases, recipe)
        self._columns = [self.names.index(name) for name in self.outlined]
        self._clean = [case for case in cases if (case.labels[self._columns] == 0).all()]
        self.per_epoch = max(len(cases) // recipe.schedule.batch, 1)
        self.chances = chances_of(cases, recipe)

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.schedule.epochs

    def __getitem__(self, step: int) -> Batch:
        seed = self.recipe.schedule.seed
        drawn = list(enumerate(self._draw(step), 1))[self.rank :: self.ranks]
        examples = [self._example(i, np.random.default_rng([seed, step, 1, n])) for n, i in drawn]
        rng = np.random.default_rng([seed, step, 2, self.rank])
        asked = [each.sources for each in (self.recipe.crops, self.recipe.outlines) if each]
        count = max(asked, default=0) if self.masked else 0
        sources = [self._crop_source(rng) for _ in range(count)]
        parts = (*zip(*examples, strict=True), *([each[i] for each in sources] for i in range(3)))
        return Batch(*(torch.from_numpy(np.array(part)) for part in parts))

    def _draw(self, step: int) -> NDArray[np.int64]:
        seed, size = self.recipe.schedule.seed, self.recipe.schedule.batch
        if self.recipe.schedule.balanced:
            return np.random.default_rng([seed, step]).choice(len(self.cases), size, p=self.chances)
        epoch, within = divmod(step, self.per_epoch)
        order = np.random.default_rng([seed, epoch]).permutation(len(self.cases))
        return order[within * size : (within + 1) * size]

    def _crop_source(self, rng: Generator) -> tuple[Pixels, NDArray[np.bool_], list[bool]]:
        among = self._clean if self._clean and rng.random() < CLEAN_SOURCES else self.masked
        case = among[rng.integers(len(among))]
        pixels, masks = self._with_masks(case)
        empty = np.zeros(pixels.shape[:2], bool)
        stack = np.dstack([masks.get(name, empty) for name in self.outlined]) * np.uint8(255)
        pixels, moved = augment(pixels, self.recipe.augmentation, rng, stack)
        known = [n in masks or case.labels[self.names.index(n)] == 0 for n in self.outlined]
        return pixels, np.moveaxis(moved > COVERED, 2, 0), known

    def _example(self, index: int, rng: Generator) -> tuple[Pixels, NDArray[np.float32]]:
        case = self.cases[index]
        pixels, labels = case.prepared(self.recipe.preprocessing).pixels, case.labels.copy()
        clean = (labels[self._columns] == 0).all()
        if self.masked and clean and rng.random() < self.recipe.composites:
            donor = self.masked[rng.integers(len(self.masked))]
            pixels, copied = transplant(pixels, *self._with_masks(donor), rng)
            if copied:  # the donor's disease comes along, but not its severity
                given = (donor.labels == 1) & (labels != 1)
                given[self._columns] = False
                is_class = np.arange(len(labels)) < len(self.recipe.vocabulary.classes)
                labels[given] = np.where(is_class, 1, np.nan)[given]
                labels[[self.names.index(name) for name in copied]] = 1
        healthy = NORMAL in self.names and labels[self.names.index(NORMAL)] == 1
        if healthy and rng.random() < self.recipe.beside_fovea:
            pixels = beside_fovea(pixels, rng)
        if (
            healthy
            and rng.random() < self.recipe.anomalies
            and (drawn := with_anomaly(pixels, rng)) is not None
        ):
            pixels = drawn
            labels[:] = [name == self.recipe.vocabulary.catch_all for name in self.names]
        return augment(pixels, self.recipe.augmentation, rng)[0], labels

    def _with_masks(self, case: Case) -> tuple[Pixels, Masks]:
        steps = self.recipe.preprocessing
        prepared, size = case.prepared(steps), (steps.width, steps.height)
        return prepared.pixels, {n: case.mask(n, size, prepared.box) > COVERED for n in case.masks}
