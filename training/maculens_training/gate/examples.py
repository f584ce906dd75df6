"""What the gate learns from: graded images, ordinary ones, spoiled copies and foreign pictures."""

import io
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image

from maculens.bundle.runtime import Session
from maculens.datasets.cases import Case, Selection
from maculens.datasets.truth import eye_groups
from maculens.imaging.decoding import decode
from maculens.imaging.preparation import Prepared, prepare
from maculens_training.data.augmentation import augment
from maculens_training.data.batches import chances_of
from maculens_training.gate import disc
from maculens_training.gate.defects import DEFECTS, aimed_at, harmless
from maculens_training.gate.drawing import add_noise
from maculens_training.gate.foreign import foreign_picture
from maculens_training.recipes.schema import Recipe

QUESTIONS = ("foreign", "poor", "cataract", "disc")
UNGRADED = 0.25  # the weight of "readable", where nobody has said so
Kind = Literal["real", "varied", "spoiled", "foreign"]


class Example(NamedTuple):
    case: Case
    kind: Kind
    seed: int
    healthy: bool


def is_among(case: Case, selections: Sequence[Selection]) -> bool:
    return any(selection.matches(case.cells) for selection in selections)


def plan_examples(cases: list[Case], recipe: Recipe) -> list[Example]:
    """Each graded image once, and the recipe's number of further examples."""
    settings, rng = recipe.gate, np.random.default_rng(recipe.schedule.seed)
    assert settings
    healthy = eye_groups(cases, recipe.vocabulary)["normal"]
    unfit = [is_among(case, settings.poor + settings.cataract) for case in cases]
    graded = [n for n, case in enumerate(cases) if unfit[n] or is_among(case, settings.good)]
    sound = [
        n
        for n, case in enumerate(cases)
        if not (unfit[n] or (settings.doubtful and settings.doubtful.search(case.source_label)))
        and not np.isnan(case.labels).all()
    ]
    kinds: list[Kind] = ["real", "varied", "spoiled", "foreign"]
    # As in training: a rare, florid disease must not look foreign for want of examples.
    drawn = zip(
        rng.choice(sound, settings.examples, p=chances_of([cases[n] for n in sound], recipe)),
        rng.choice(len(kinds), settings.examples, p=[0.2, 0.3, 0.28, 0.22]),
        strict=True,
    )
    chosen = [*((n, 0) for n in graded), *drawn]
    return [Example(cases[n], kinds[k], seed, healthy[n]) for seed, (n, k) in enumerate(chosen)]


def summarise(example: Example, trunk: Session, recipe: Recipe) -> dict[str, ArrayLike]:
    case, kind, settings = example.case, example.kind, recipe.gate
    assert settings
    rng = np.random.default_rng([recipe.schedule.seed, example.seed])
    prepared, defect = case.prepared(recipe.preprocessing), -1
    good, poor, cataract = (
        is_among(case, s) for s in (settings.good, settings.poor, settings.cataract)
    )
    answers = {"foreign": 0, "poor": poor or cataract, "cataract": cataract, "disc": math.nan}
    weights = dict.fromkeys(QUESTIONS, 1.0)
    if not (good or poor):  # nor does every cataract hide the retina
        weights["poor"] = 2 * UNGRADED if cataract else UNGRADED
    if poor and not cataract:  # a grader does not say why
        weights["cataract"] = UNGRADED
    # In a diseased eye, the brightest spot need not be the disc.
    place = disc.locate(prepared.pixels) if settings.finds_disc and example.healthy else None
    if place is not None and kind in ("real", "varied"):
        answers["disc"] = disc.is_central(place)
    fineness = prepared.fineness
    if kind != "real":
        image = _varied(prepared, recipe, rng)
        if kind == "foreign":
            image, answers = foreign_picture(image, rng), dict.fromkeys(QUESTIONS, math.nan)
            answers["foreign"] = 1
        elif kind == "spoiled":
            defect = int(rng.integers(len(DEFECTS[recipe.modality])))
            image = list(DEFECTS[recipe.modality].values())[defect].spoil(image, rng)
            answers["poor"], weights["poor"], weights["cataract"] = 1, 1, UNGRADED
        elif place is not None and answers["disc"] == 0 and rng.random() < 0.3:
            image = aimed_at(Image.fromarray(prepared.pixels), rng.uniform(0.7, 0.95), place, rng)
            answers["disc"] = 1
        else:
            image = harmless(image, recipe.modality, rng)
        prepared = _as_saved(image, recipe, rng)
    return {
        "summary": trunk.run({"pixels": prepared.pixels[None]})["summary"][0],
        "fineness": fineness[0],
        "answers": np.array([*answers.values()], np.float32),
        "weights": np.array([*weights.values()], np.float32),
        "defect": defect,
    }


def _varied(prepared: Prepared, recipe: Recipe, rng: Generator) -> Image.Image:
    # Mild geometry: a turned or shrunken frame would look like a hidden or off-centre one.
    effects = recipe.augmentation.effects | {"glare": 0}  # nor is it the gate's to overlook
    changes = {"rotation": 8, "shift": 0.02, "effects": effects}
    settings = recipe.augmentation.model_copy(update=changes)
    pixels = augment(prepared.pixels, settings, rng)[0] if rng.random() < 0.7 else prepared.pixels
    return Image.fromarray(pixels.squeeze())


def _as_saved(image: Image.Image, recipe: Recipe, rng: Generator) -> Prepared:
    saved = io.BytesIO()
    # A camera adds its noise after the optics, so a real blurred picture is not smooth.
    image = add_noise(image, rng.uniform(0, 2.5), rng) if rng.random() < 0.7 else image
    image.save(saved, "JPEG", quality=int(rng.integers(70, 98)))
    return prepare(decode(saved.getvalue()), recipe.preprocessing)
