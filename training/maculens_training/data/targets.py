"""What a network is asked to learn of each image: its labels, and values for their blanks."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from maculens.bundle.folders import find_bundle
from maculens.bundle.model import Bundle, read_manifest
from maculens.bundle.runtime import Runtime
from maculens.bundle.sampling import to_probabilities
from maculens.datasets.artefacts import Deadline, fingerprint, tabulate
from maculens.datasets.cases import Case
from maculens.errors import TrainingError
from maculens_training.recipes.schema import Recipe


def with_assumptions(case: Case, recipe: Recipe, *, certain_only: bool = False) -> Case:
    """Calibration and reports use only the assumptions that are certain."""
    labels, names = case.labels.copy(), list(recipe.vocabulary.findings)
    for assumption in recipe.assumptions:
        if (assumption.certain or not certain_only) and assumption.matches(case.cells):
            labels[[name in assumption.unknown for name in names]] = np.nan
            assumed = [assumption.labels.get(name, np.nan) for name in names]
            np.copyto(labels, assumed, where=np.isnan(labels))
    return replace(case, labels=labels)


def with_soft_labels(
    cases: list[Case], recipe: Recipe, folder: Path, deadline: Deadline
) -> list[Case]:
    """Fill what is still blank with a teacher's probabilities, which are stored in `folder`."""
    if not (settings := recipe.soft_labels):
        return cases
    teacher = Bundle(find_bundle(Path(settings.teacher)), Runtime(threads=1))
    manifest, steps = teacher.manifest, recipe.preprocessing
    ours, theirs = list(recipe.vocabulary.findings), list(manifest.vocabulary.findings)
    if manifest.preprocessing.model_copy(update={"resize": steps.resize}) != steps:
        raise TrainingError(f"The teacher {settings.teacher} takes another input than this recipe.")
    if missing := set(settings.findings) - set(theirs):
        raise TrainingError(f"The teacher {settings.teacher} does not know {min(missing)}.")

    def taught(case: Case) -> dict[str, np.ndarray]:
        logits = teacher.sample(teacher.encode(case.prepared(steps))).logits
        return {"probabilities": np.median(to_probabilities(logits, manifest), axis=0)}

    name = fingerprint(teacher.sha256, [case.content for case in cases])
    stored = tabulate(folder / f"teach-{name}.npz", cases, taught, "Asking the teacher", deadline)
    soft = np.full((len(cases), len(ours)), np.nan, np.float32)
    for finding in settings.findings:
        soft[:, ours.index(finding)] = stored["probabilities"][:, theirs.index(finding)]
    return [
        replace(case, labels=np.where(np.isnan(case.labels), row, case.labels))
        for case, row in zip(cases, soft, strict=True)
    ]


def describe_soft_labels(recipe: Recipe) -> dict[str, object] | None:
    """For the model card, which names the teacher and not its folder."""
    if not (settings := recipe.soft_labels):
        return None
    teacher = read_manifest(find_bundle(Path(settings.teacher)))
    return {"teacher": f"{teacher.name} {teacher.version}", "findings": settings.findings}
