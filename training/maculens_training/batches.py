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

from maculens.evaluation.labels import Case, patient_weights
from maculens.evaluation.truth import eye_groups
from maculens.imaging.preparation import Pixels, prepare
from maculens_training.augmentation import augment
from maculens_training.recipe import Recipe
from maculens_training.separation import Masks, choose_crop, transplant

CROP_SOURCES = 3


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    crop_sources: Tensor
    """Whole images: crops are cut after normalisation, which depends on the whole."""
    crop_corners: Tensor
    """For each crop: its source, top and left."""
    crop_labels: Tensor


class Batches(Dataset[Batch]):
    """The batch of each step. It depends on the seed and the step alone, so a run can resume."""

    def __init__(self, cases: list[Case], recipe: Recipe) -> None:
        self.recipe = recipe
        self.names = list(recipe.vocabulary.findings)
        self.classes = len(recipe.vocabulary.classes)
        self.cases = [_with_assumptions(case, recipe) for case in cases]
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
        rng = np.random.default_rng([self.recipe.schedule.seed, step])
        drawn = rng.choice(len(self.cases), self.recipe.schedule.batch, p=self.chances)
        pixels, labels = zip(*(self._example(index, rng) for index in drawn), strict=True)
        sources, corners, crop_labels = [], [], []
        if (crops := self.recipe.crops) and self.masked:
            for source, index in enumerate(rng.integers(len(self.masked), size=CROP_SOURCES)):
                case = self.masked[index]
                image, masks = augment(*self._load(case, masks=True), self.recipe.augmentation, rng)
                sources.append(image)
                # What the whole image lacks, each crop lacks.
                absent = {n: 0.0 for n, v in zip(self.names, case.labels, strict=True) if v == 0}
                for _ in range(max(crops.count // CROP_SOURCES, 1)):
                    top, left, known = choose_crop(image, masks, crops.size, rng)
                    corners.append((source, top, left))
                    row = [(absent | known).get(name, np.nan) for name in self.names]
                    crop_labels.append(np.array(row[self.classes :], np.float32))
        parts = (pixels, labels, sources, corners, crop_labels)
        return Batch(*(torch.from_numpy(np.array(part)) for part in parts))

    def _example(self, index: int, rng: Generator) -> tuple[Pixels, NDArray[np.float32]]:
        case = self.cases[index]
        pixels, labels = self._load(case)[0], case.labels.copy()
        if self.healthy[index] and self.masked and rng.random() < self.recipe.composites:
            donor = self.masked[rng.integers(len(self.masked))]
            pixels, copied = transplant(pixels, *self._load(donor, masks=True), rng)
            if copied:
                labels[: self.classes][donor.labels[: self.classes] == 1] = 1
                labels[[self.names.index(name) for name in copied]] = 1
        return augment(pixels, {}, self.recipe.augmentation, rng)[0], labels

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


def _with_assumptions(case: Case, recipe: Recipe) -> Case:
    labels = case.labels.copy()
    for assumption in recipe.assumptions:
        if assumption.source_label.fullmatch(case.source_label):
            assumed = [assumption.labels.get(name, np.nan) for name in recipe.vocabulary.findings]
            np.copyto(labels, assumed, where=np.isnan(labels))
    return replace(case, labels=labels)
