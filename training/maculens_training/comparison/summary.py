"""The folds' mean and deviation, mean ROC curves, and t-tests between recipes."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import ttest_ind

from maculens.datasets.cases import in_split
from maculens.datasets.labels import cases_of, read_cases
from maculens.datasets.sheets import read_sheet
from maculens.errors import TrainingError
from maculens.validation.tables import Table
from maculens_training.comparison.folds import FALSE_RATES, Fold, cross_validate
from maculens_training.model.processes import together
from maculens_training.recipes.schema import Recipe

Results = dict[str, list[Fold]]


def compare_recipes(
    recipes: list[Recipe], labels: Path, other: Path | None, folds: int, out: Path
) -> list[Table]:
    """Leave comparison.json and roc.png in `out`. The test split stays unseen."""
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise TrainingError("Two recipes have the same name.")
    sheet, work = read_sheet(labels), []
    for recipe in recipes:
        cases = cases_of(recipe.rows.of(sheet), recipe.vocabulary)
        others = read_cases(other, recipe.vocabulary) if other else []
        work.append(
            (recipe, in_split(cases, "train", "val") if "split" in sheet.columns else cases, others)
        )
    with together() as place:
        results = {job[0].name: cross_validate(*job, folds, out / job[0].name) for job in work}
    return report(results, out) if place.rank == 0 else []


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
        Table("p", "Student's t-test, two-tailed.", [*heading, *map(" / ".join, pairs)], tests),
    ]
    saved = {"tables": [table._asdict() for table in tables], "folds": results}
    (out / "comparison.json").write_text(json.dumps(saved), "utf-8")
    figure.savefig(out / "roc.png")
    return tables if pairs else tables[:1]


def _mean_and_deviation(aucs: list[float]) -> str:
    return f"{np.mean(aucs):.3f} ± {np.std(aucs, ddof=1):.3f}" if len(aucs) > 1 else "n/a"


def _p_value(one: list[float], other: list[float]) -> str:
    if min(len(one), len(other)) < 2 or not np.ptp(one) * np.ptp(other):
        return "n/a"
    return f"{ttest_ind(one, other).pvalue:.3f}"
