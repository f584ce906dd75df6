"""Fitting a recipe to the labels at hand: its findings become those that they can teach."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from maculens.analysis.wording import NOTHING_FOUND
from maculens.bundle.vocabulary import NORMAL, Vocabulary
from maculens.datasets.cases import Case, in_split
from maculens.datasets.labels import by_diagnosis, diagnoses, unused_findings
from maculens.datasets.sheets import Sheet, as_name
from maculens.errors import LabelError, describe
from maculens.notices import notice
from maculens_training.data.targets import with_assumptions
from maculens_training.recipes.schema import Recipe

FEWEST = 3  # images of a class that the recipe does not know; fewer look like a slip of the pen


def with_new_findings(
    recipe: Recipe, sheet: Sheet, classes: Sequence[str] = (), lesions: Sequence[str] = ()
) -> Recipe:
    """Add the diagnoses that the labels name, and the classes and lesions that were asked for."""
    classes, lesions = [*map(as_name, classes)], [*map(as_name, lesions)]
    if missing := {*classes, *lesions} - set(sheet.columns):
        raise LabelError(f"The labels have no column named {min(missing)}.")
    if not classes and by_diagnosis(sheet.columns, recipe.vocabulary):
        classes = _new_diagnoses(sheet, recipe.vocabulary)
    fields, known = recipe.model_dump(), {*map(as_name, recipe.vocabulary.findings)}
    vocabulary = fields["vocabulary"]
    for kind, names in (("classes", classes), ("lesions", lesions)):
        vocabulary[kind] |= {name: _new_label(name) for name in names if name not in known}
    vocabulary["not_assessed"] = [
        n for n in vocabulary["not_assessed"] if n not in classes + lesions
    ]
    for name, label in vocabulary["classes"].items():
        if name != NORMAL:  # a new lesion may be a sign of any disease; training finds out which
            label["signs"] = [*label.get("signs", ()), *(n for n in lesions if n not in known)]
    recipe = _validated(fields)
    if unused := unused_findings(sheet, recipe.vocabulary):
        notice(f"Not learned: {', '.join(unused)}. Name each with --class or --lesion to learn it.")
    return recipe


def _new_diagnoses(sheet: Sheet, vocabulary: Vocabulary) -> list[str]:
    known = diagnoses(vocabulary)
    said = [as_name(row.cells.get("diagnosis", "")) for row in sheet.rows]
    new = Counter(name for name in said if name not in known)
    if rare := next((name for name, count in new.items() if count < FEWEST), None):
        raise LabelError(
            f"{sheet.rows[said.index(rare)].where}: diagnosis is {rare!r}, which is none "
            f"of {', '.join(vocabulary.classes)}, and too rare to be a new class."
        )
    return sorted(new)


def _new_label(name: str) -> dict[str, str]:
    if name == NORMAL:
        return {"display": NOTHING_FOUND, "definition": "None of the others.", "priority": "none"}
    notice(f"{name} is new. Its priority is undetermined until a recipe gives it one.")
    wording = name.replace("_", " ").capitalize()
    return {"display": wording, "definition": f"{wording}, as the training labels use it."}


def without_unlearnable(recipe: Recipe, cases: list[Case]) -> Recipe:
    """Move findings with no training example, or no counter-example, to `not_assessed`.

    Served, such a finding would be confidently absent in every eye.
    """
    training = in_split(cases, *recipe.rows.fit_on)
    labels = np.array([with_assumptions(case, recipe).labels for case in training])
    taught = np.logical_and((labels > 0.5).any(0), (labels < 0.5).any(0))
    taught |= [
        bool(recipe.anomalies) and n == recipe.vocabulary.catch_all
        for n in recipe.vocabulary.findings
    ]
    gone = [name for name, kept in zip(recipe.vocabulary.findings, taught, strict=True) if not kept]
    if not gone:
        return recipe
    if NORMAL in gone:
        raise LabelError(
            "The training labels need healthy eyes, named normal, and diseased ones. "
            "Otherwise every eye would be given a disease, or none would."
        )
    notice(f"Not assessed, for want of positive or negative training labels: {', '.join(gone)}.")
    fields = recipe.model_dump()
    vocabulary = fields["vocabulary"]
    vocabulary["not_assessed"] = (*vocabulary["not_assessed"], *gone)
    parts = [assumption["labels"] for assumption in fields["assumptions"]]
    for part in (vocabulary["classes"], vocabulary["lesions"], *parts):
        for name in gone:
            part.pop(name, None)
    for holder, key in (
        *((label, "signs") for label in vocabulary["classes"].values()),
        *((assumption, "unknown") for assumption in fields["assumptions"]),
        *([(fields["soft_labels"], "findings")] if recipe.soft_labels else []),
    ):
        holder[key] = [name for name in holder[key] if name not in gone]
    scales = vocabulary["scales"].items()
    vocabulary["scales"] = {n: scale for n, scale in scales if not set(scale["steps"]) & set(gone)}
    vocabulary["lookalikes"] = [
        g for g in vocabulary["lookalikes"] if not set(g["classes"]) & set(gone)
    ]
    return _validated(fields)


def with_own_provenance(recipe: Recipe, cases: list[Case], earlier: Recipe | None) -> Recipe:
    """Keep only those credits, limits and methods that hold for these cases."""
    used = {"pretraining", *(case.source for case in cases)}
    sources = {name: source for name, source in recipe.sources.items() if name in used}
    limits = recipe.limits if sources == recipe.sources else ()
    inherited = earlier.sources if earlier else {}
    assumed = tuple(a for a in recipe.assumptions if any(a.matches(case.cells) for case in cases))
    changes = {"sources": inherited | sources, "limits": limits, "assumptions": assumed}
    unmasked = {} if any(case.masks for case in cases) else {"crops": None, "composites": 0}
    return recipe.model_copy(update=changes | unmasked)


def _validated(fields: dict[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        reason = describe(error.errors())
        raise LabelError(f"The recipe cannot learn from these labels: {reason}") from None
