"""Training batches, read from the files as the service reads them."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from maculens.evaluation.labels import Case
from maculens.imaging.preparation import Pixels, prepare
from maculens_training.augmentation import augment
from maculens_training.recipe import Crops, Recipe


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
        self.cases = [_with_assumptions(case, recipe) for case in cases]
        self.masked = [case for case in self.cases if case.masks]
        self.per_epoch = max(len(cases) // recipe.schedule.batch, 1)
        # Square-root balance over the combinations of positive classes.
        kinds = [tuple(case.labels[: len(recipe.vocabulary.classes)] > 0.5) for case in self.cases]
        counts = Counter(kinds)
        weights = np.array([max(counts[kind], 20) ** -0.5 for kind in kinds])
        self.chances = weights / weights.sum()

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.schedule.epochs

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.recipe.schedule.seed, step])
        drawn = rng.choice(len(self.cases), self.recipe.schedule.batch, p=self.chances)
        cases = [self.cases[index] for index in drawn]
        pixels = [self._load(case, [], rng)[0] for case in cases]
        sources, corners, labels = [], [], []
        if self.recipe.crops and self.masked:
            for source, index in enumerate(rng.integers(len(self.masked), size=2)):
                case = self.masked[index]
                image, masks = self._load(case, list(case.masks), rng)
                sources.append(image)
                for _ in range(self.recipe.crops.count // 2):
                    top, left, crop_labels = self._crop(case, image, masks, self.recipe.crops, rng)
                    corners.append((source, top, left))
                    labels.append(crop_labels)
        parts = (pixels, [case.labels for case in cases], sources, corners, labels)
        return Batch(*(torch.from_numpy(np.array(part)) for part in parts))

    def _load(
        self, case: Case, lesions: list[str], rng: Generator
    ) -> tuple[Pixels, dict[str, NDArray[np.bool_]]]:
        steps = self.recipe.preprocessing
        prepared = prepare(case.picture(), steps)
        size = (steps.width, steps.height)
        masks = [
            Image.open(case.masks[name]).convert("L").resize(size, box=prepared.box)
            for name in lesions
        ]
        pixels, masks = augment(prepared.pixels, masks, self.recipe.augmentation, rng)
        return pixels, {n: np.asarray(mask) > 96 for n, mask in zip(lesions, masks, strict=True)}

    def _crop(
        self,
        case: Case,
        pixels: Pixels,
        masks: dict[str, NDArray[np.bool_]],
        crops: Crops,
        rng: Generator,
    ) -> tuple[int, int, NDArray[np.float32]]:
        """Choose a crop near a lesion or on any tissue, and label it as a whole."""
        lesion = list(masks.values())[rng.integers(len(masks))]
        tissue = pixels[..., 0] >= pixels[::4, ::4, 0].mean()
        spots = np.flatnonzero(lesion if lesion.any() and rng.random() < 0.6 else tissue)
        spot = np.unravel_index(rng.choice(spots) if spots.size else 0, lesion.shape)
        corner = spot - (rng.uniform(-0.1, 1.1, 2) * crops.size).astype(int)
        top, left = corner.clip(0, np.array(lesion.shape) - crops.size)
        vocabulary = self.recipe.vocabulary
        labels = np.where(case.labels[len(vocabulary.classes) :] == 0, 0, np.nan).astype(np.float32)
        for index, name in enumerate(vocabulary.lesions):
            if name in masks:
                area = masks[name][top : top + crops.size, left : left + crops.size].sum()
                labels[index] = 0 if area == 0 else 1 if area >= 12 else np.nan
        return top, left, labels


def _with_assumptions(case: Case, recipe: Recipe) -> Case:
    labels = case.labels.copy()
    for assumption in recipe.assumptions:
        if assumption.source_label.fullmatch(case.source_label):
            assumed = [assumption.labels.get(name, np.nan) for name in recipe.vocabulary.findings]
            np.copyto(labels, assumed, where=np.isnan(labels))
    return replace(case, labels=labels)
