"""The folds' mean and deviation, mean ROC curves, and paired t-tests between recipes."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

from maculens.datasets.cases import in_split
from maculens.datasets.index import Index
from maculens.datasets.labels import cases_of
from maculens.datasets.sheets import read_sheet
from maculens.datasets.splitting import patient_folds
from maculens.errors import TrainingError
from maculens.validation.tables import Table
from maculens_training.comparison.folds import FALSE_RATES, Fold, cross_validate
from maculens_training.model.processes import process_group
from maculens_training.recipes.schema import Recipe

_PAIRED = (
    "A two-tailed t-test, paired by fold. Folds share training data, so it is optimistic. "
    "A large p does not show that two recipes are equal."
)
Results = dict[str, list[Fold]]


def compare_recipes(
    recipes: list[Recipe], labels: Path, other: Path | None, folds: int, out: Path
) -> list[Table]:
    """Leave comparison.json and roc.png in `out`. The test split stays unseen."""
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise TrainingError("Two recipes have the same name.")
    sheet, work = read_sheet(labels), []
    with process_group() as process:
        for recipe in recipes:
            with process.first_then_others():
                index = Index(out / "cache", recipe.preprocessing)
                cases = cases_of(sheet.selected(recipe.rows.matches), recipe.vocabulary, index)
                others = cases_of(read_sheet(other), recipe.vocabulary, index) if other else []
            kept = in_split(cases, "train", "val") if "split" in sheet.columns else cases
            work.append((recipe, kept, others))
        # One division for all the recipes, so that their folds are pairs.
        everyone = list(
            {case.digest: case for _, cases, _ in work[::-1] for case in cases}.values()
        )
        sides = patient_folds(everyone, [case.labels[0] == 1 for case in everyone], folds)
        fold_of = {case.patient: int(side) for case, side in zip(everyone, sides, strict=True)}
        results = {job[0].name: cross_validate(*job, fold_of, out / "stages") for job in work}
    return report(results, out) if process.rank == 0 else []


def report(results: Results, out: Path) -> list[Table]:
    measures = list(
        dict.fromkeys(
            (images, measure)
            for folds in results.values()
            for fold in folds
            for images, scores in fold.items()
            for measure in scores
        )
    )
    means, tests, pairs = [], [], list(combinations(results, 2))
    figure = Figure(figsize=(12, 4 * -(-len(measures) // 3) or 4), layout="constrained")
    for index, (images, measure) in enumerate(measures, 1):
        found = {
            name: [fold[images][measure] for fold in folds if measure in fold[images]]
            for name, folds in results.items()
        }
        aucs = {name: [each["auc"] for each in scores] for name, scores in found.items()}
        means.append([images, measure, *map(_mean_and_deviation, aucs.values())])
        tests.append([images, measure, *(_p_value(aucs[a], aucs[b]) for a, b in pairs)])
        axes = figure.add_subplot(-(-len(measures) // 3), 3, index)
        axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
        axes.set_title(f"{measure}, {images}", parse_math=False)
        for colour, (name, scores) in enumerate(found.items()):
            if scores:
                curve = np.mean([each["roc"] for each in scores], 0)
                axes.plot(FALSE_RATES, curve, f"C{colour}", label=name)
        axes.legend(loc="lower right")
    heading = ["Images", "Measure"]
    tables = [
        Table("AUC", "The folds' mean and standard deviation.", [*heading, *results], means),
        Table("p", _PAIRED, [*heading, *map(" / ".join, pairs)], tests),
    ]
    saved = {"tables": [table._asdict() for table in tables], "folds": results}
    (out / "comparison.json").write_text(json.dumps(saved), "utf-8")
    figure.savefig(out / "roc.png")
    return tables if pairs else tables[:1]


def _mean_and_deviation(aucs: list[float]) -> str:
    return f"{np.mean(aucs):.3f} ± {np.std(aucs, ddof=1):.3f}" if len(aucs) > 1 else "n/a"


def _p_value(one: list[float], other: list[float]) -> str:
    if len(one) != len(other) or len(one) < 2 or np.ptp(np.subtract(one, other)) < 1e-9:
        return "n/a"
    return f"{ttest_rel(one, other).pvalue:.3f}"
