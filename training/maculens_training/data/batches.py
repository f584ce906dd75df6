"""Training batches, read from the files as the service reads them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from maculens.datasets.cases import Case, patient_weights
from maculens.datasets.truth import eye_groups
from maculens.imaging.preparation import Pixels, prepare
from maculens_training.data.crops import Masks, transplant
from maculens_training.recipes.schema import Recipe

HEALTHY_SOURCES = 0.2  # of the images that crops are cut from


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    crop_sources: Tensor
    """Whole images: crops are cut after normalisation, which depends on the whole."""
    crop_masks: Tensor
    crop_known: Tensor
    """For each source and lesion: it has a mask, or is known to be absent."""


class Batches(Dataset[Batch]):
    """One process's share of each step. The seed and the step decide it, so a run can resume."""

    def __init__(self, cases: list[Case], recipe: Recipe, rank: int = 0, ranks: int = 1) -> None:
        self.recipe, self.rank, self.ranks = recipe, rank, ranks
        self.names = list(recipe.vocabulary.findings)
        self.classes = len(recipe.vocabulary.classes)
        self.cases = [with_assumptions(case, recipe) for case in cases]
        self.masked = [case for case in self.cases if case.masks]
        labels = np.array([case.labels for case in self.cases])
        self.healthy = eye_groups(labels, recipe.vocabulary)["normal"]
        self.per_epoch = max(len(cases) // recipe.schedule.batch, 1)
        # Square-root balance over patients, and then over the combinations of positive classes.
        weights = patient_weights(cases)
        _, kinds = np.unique(labels[:, : self.classes] > 0.5, axis=0, return_inverse=True)
        weights /= np.bincount(kinds, weights).clip(min=21)[kinds] ** 0.5
        self.chances = weights / weights.sum()

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.schedule.epochs

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.recipe.schedule.seed, step, self.rank + 1])
        drawn = self._draw(step)[self.rank :: self.ranks]
        pixels, labels = zip(*(self._example(index, rng) for index in drawn), strict=True)
        count = self.recipe.crops.sources if self.recipe.crops and self.masked else 0
        sources = [self._crop_source(rng) for _ in range(count)]
        parts = (pixels, labels, *([source[i] for source in sources] for i in range(3)))
        return Batch(*(torch.from_numpy(np.array(part)) for part in parts))

    def _draw(self, step: int) -> NDArray[np.int64]:
        seed, size = self.recipe.schedule.seed, self.recipe.schedule.batch
        if self.recipe.schedule.balanced:
            return np.random.default_rng([seed, step]).choice(len(self.cases), size, p=self.chances)
        epoch, within = divmod(step, self.per_epoch)
        order = np.random.default_rng([seed, epoch]).permutation(len(self.cases))
        return order[within * size : (within + 1) * size]

    def _crop_source(self, rng: Generator) -> tuple[Pixels, list[NDArray[np.bool_]], list[bool]]:
        case = self.masked[rng.integers(len(self.masked))]
        if self.healthy.any() and rng.random() < HEALTHY_SOURCES:
            case = self.cases[rng.choice(np.flatnonzero(self.healthy))]
        pixels, masks = self._load(case, masks=True)
        lesions = dict(zip(self.names[self.classes :], case.labels[self.classes :], strict=True))
        return (
            pixels,
            [masks.get(name, np.zeros(pixels.shape[:2], bool)) for name in lesions],
            [name in masks or label == 0 for name, label in lesions.items()],
        )

    def _example(self, index: int, rng: Generator) -> tuple[Pixels, NDArray[np.float32]]:
        case = self.cases[index]
        pixels, labels = self._load(case)[0], case.labels.copy()
        if self.healthy[index] and self.masked and rng.random() < self.recipe.composites:
            donor = self.masked[rng.integers(len(self.masked))]
            pixels, copied = transplant(pixels, *self._load(donor, masks=True), rng)
            if copied:
                labels[: self.classes][donor.labels[: self.classes] == 1] = 1
                labels[[self.names.index(name) for name in copied]] = 1
        return pixels, labels

    def _load(self, case: Case, *, masks: bool = False) -> tuple[Pixels, Masks]:
        steps = self.recipe.preprocessing
        prepared = prepare(case.picture(), steps)
        loaded = {}
        for name, path in case.masks.items() if masks else ():
            with Image.open(path) as mask:
                size = (steps.width, steps.height)
                resized = mask.convert("L").resize(size, Image.Resampling.BOX, prepared.box)
            loaded[name] = np.asarray(resized) > 96
        return prepared.pixels, loaded


def with_assumptions(case: Case, recipe: Recipe) -> Case:
    labels = case.labels.copy()
    for assumption in recipe.assumptions:
        if assumption.source_label.fullmatch(case.source_label):
            assumed = [assumption.labels.get(name, np.nan) for name in recipe.vocabulary.findings]
            np.copyto(labels, assumed, where=np.isnan(labels))
    return replace(case, labels=labels)
