"""`maculens train`: train, fit the gate, export, calibrate, evaluate."""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path

from maculens.analyzer import Analyzer
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle, write_manifest
from maculens.bundle.runtime import Runtime
from maculens.datasets.cases import Case, in_split
from maculens.datasets.labels import cases_of
from maculens.datasets.sheets import read_sheet
from maculens.errors import TrainingError
from maculens.imaging.preparation import prepare
from maculens.validation.calibration import calibrate
from maculens.validation.observations import observe
from maculens.validation.report import evaluate_cases, headline, model_card
from maculens_training.data.adaptation import (
    with_new_findings,
    with_own_provenance,
    without_unlearnable,
)
from maculens_training.export.bundle import check_agreement, export_graphs
from maculens_training.export.onnx_graph import round_weights
from maculens_training.gate.fitting import Gate, fit_gate, make_examples, with_limits
from maculens_training.model.inheritance import read_network
from maculens_training.model.loop import fit
from maculens_training.model.network import Encoder, Network
from maculens_training.model.processes import together
from maculens_training.recipes.schema import Recipe, read_recipe


def train_bundle(
    recipe: Recipe,
    labels: Path,
    out: Path,
    *,
    report_split: str | None = None,
    start_from: Path | None = None,
    teachers: Sequence[Path] = (),
    classes: Sequence[str] = (),
    lesions: Sequence[str] = (),
) -> Path | None:
    """Leave a checkpoint, a bundle and its report in `out`, and return the bundle's folder.

    Of several processes, only the first goes on after training. The others return None.
    """
    sheet = recipe.rows.of(read_sheet(labels))
    recipe = with_new_findings(recipe, sheet, classes, lesions)
    cases = cases_of(sheet, recipe.vocabulary)
    if not teachers and (learnable := without_unlearnable(recipe, cases)) is not recipe:
        cases = [case.narrowed(recipe.vocabulary, learnable.vocabulary) for case in cases]
        recipe = learnable
    earlier = read_network(start_from) if start_from else None
    recipe = with_own_provenance(recipe, cases, earlier.recipe if earlier else None)
    if earlier and start_from and not start_from.is_file():  # a bundle brings its architecture
        if earlier.recipe.modality != recipe.modality:
            raise TrainingError(f"{start_from} does not read {recipe.modality} images.")
        design = {name: getattr(earlier.recipe, name) for name in ("network", "preprocessing")}
        recipe = Recipe.model_validate(dict(recipe) | design)
    training = in_split(cases, *recipe.rows.fit_on)
    validation = in_split(cases, *recipe.rows.calibrate_on)
    split = report_split or ("test" if any(case.split == "test" for case in cases) else "val")
    reported = in_split(cases, split)

    # Built aside, so that an interrupted run leaves nothing uncalibrated to be served.
    draft, folder = out / ".draft", out / recipe.name
    draft.mkdir(parents=True, exist_ok=True)
    with together() as place:
        taught_by = [*map(read_network, teachers)] or _train_teachers(recipe, training, out)
        network = fit(
            recipe, training, out / "checkpoint.pt", start_from=earlier, teachers=taught_by
        )
    if place.rank > 0:
        return None
    if "split" not in sheet.columns:
        with (out / "split.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                [("image", "split"), *((c.image.absolute(), c.split) for c in cases)]
            )
    round_weights(network)
    gate = None
    if recipe.gate:
        examples = make_examples(Encoder(network), training, recipe, recipe.gate.examples)
        gate = round_weights(fit_gate(examples, recipe))
    manifest = build_bundle(network, gate, validation, draft)
    figures = evaluate_cases(Analyzer(draft), reported, split, out)
    origins = {
        "teachers": list(dict.fromkeys(each.recipe.network.trunk for each in taught_by)),
        "started_from": earlier and f"{earlier.recipe.name} {earlier.recipe.version}",
        "split_by_patient": "split" not in sheet.columns,
    }
    manifest = manifest.model_copy(
        update={"quality": headline(figures), "training": manifest.training | origins}
    )
    write_manifest(draft, manifest)
    (draft / "README.md").write_text(model_card(manifest, figures, recipe.limits), "utf-8")
    shutil.copytree(draft, folder, dirs_exist_ok=True)
    shutil.rmtree(draft)
    return folder


def _train_teachers(recipe: Recipe, cases: list[Case], out: Path) -> list[Network]:
    """Each with the student's findings and input."""
    shared = {n: getattr(recipe, n) for n in ("vocabulary", "assumptions", "preprocessing")}
    trained = {
        name: fit(read_recipe(name).model_copy(update=shared), cases, out / f"{Path(name).stem}.pt")
        for name in dict.fromkeys(recipe.teachers)
    }
    return [trained[name] for name in recipe.teachers]


def build_bundle(
    network: Network, gate: Gate | None, validation: list[Case], folder: Path
) -> Manifest:
    recipe = network.recipe
    write_manifest(folder, export_graphs(network, gate, folder))
    bundle = Bundle(folder, Runtime())
    spread = validation[:: max(len(validation) // 8, 1)]
    images = [prepare(case.picture(), recipe.preprocessing).pixels for case in spread]
    difference = check_agreement(network, gate, bundle, images)
    seen, manifest = observe(bundle, validation), bundle.manifest
    changes: dict[str, object] = {"training": manifest.training | {"onnx_difference": difference}}
    if recipe.gate:
        changes["gate"] = with_limits(manifest.gate, seen.gate_scores, recipe.gate)
    manifest = calibrate(manifest.model_copy(update=changes), seen, recipe.calibration)
    write_manifest(folder, manifest)
    return manifest
