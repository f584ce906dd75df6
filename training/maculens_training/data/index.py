"""The index stage: the labels as cases with cached pixels, and the recipe fitted to them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic_core import to_json

from maculens.datasets.artefacts import Deadline, drafting, fingerprint
from maculens.datasets.cases import Case
from maculens.datasets.index import Index, is_cache
from maculens.datasets.labels import cases_of
from maculens.datasets.sheets import read_sheet
from maculens.errors import LabelError
from maculens_training.data.adaptation import with_new_findings, without_unlearnable
from maculens_training.recipes.schema import Recipe


class Tables(NamedTuple):
    """Where a run's labels are, and how to read them."""

    labels: Path
    """A label table, a folder of classes, or a cache that stands in for them."""
    quality: Path | None = None
    """Further images that are graded for quality alone."""
    cache: Path | None = None
    columns: dict[str, str] | None = None
    classes: Sequence[str] = ()
    lesions: Sequence[str] = ()


class Indexed(NamedTuple):
    recipe: Recipe
    cases: list[Case]
    graded: list[Case]
    split_by_patient: bool


def index_tables(
    recipe: Recipe, tables: Tables, out: Path, deadline: Deadline, *, narrow: bool
) -> Indexed:
    """With `narrow`, findings that the labels cannot teach are left out."""
    portable = is_cache(tables.labels)
    index = Index(
        tables.labels if portable else tables.cache or out / "cache", recipe.preprocessing
    )
    whole = index.stored_table("labels") if portable else read_sheet(tables.labels, tables.columns)
    assert whole
    sheet = whole.selected(recipe.rows.matches)
    recipe = with_new_findings(recipe, sheet, tables.classes, tables.lesions)
    cases = cases_of(sheet, recipe.vocabulary, index, deadline)
    grades = read_sheet(tables.quality) if tables.quality else None
    if portable and not grades:
        grades = index.stored_table("quality")
    graded = cases_of(grades, recipe.vocabulary, index, deadline) if grades else []
    sides = {case.patient: case.split for case in cases}
    if any(sides.get(case.patient, case.split) != case.split for case in graded):
        raise LabelError("A patient is in one split for the labels and in another for quality.")
    if not portable:
        index.keep_table("labels", sheet)
        index.keep_table("quality", grades)
    if narrow and (learnable := without_unlearnable(recipe, cases)) is not recipe:
        old, recipe = recipe.vocabulary, learnable
        cases, graded = (
            [c.narrowed(old, recipe.vocabulary) for c in each] for each in (cases, graded)
        )
    _record(cases + graded, out / "stages")
    return Indexed(recipe, cases, graded, "split" not in sheet.columns)


def _record(cases: list[Case], folder: Path) -> None:
    """Which pictures the run saw, on which side, and with which labels."""
    rows = [(case.content, case.split, case.labels.tolist()) for case in cases]
    if not (path := folder / f"index-{fingerprint(rows)}.json").exists():
        with drafting(path) as draft:
            draft.write_bytes(to_json(rows, inf_nan_mode="null"))
