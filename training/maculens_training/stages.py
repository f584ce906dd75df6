"""`maculens train`: index, fit, prune, gate, export, predict, calibrate, report.

Each stage leaves one artefact in `stages/`, named by a hash of what it was made from, and is
skipped when that exists. So a run can stop at any moment, and a change redoes only what it touches.
"""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from maculens import __version__
from maculens.bundle.folders import write_manifest
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import MANIFEST, Bundle
from maculens.bundle.runtime import Runtime
from maculens.datasets.artefacts import (
    NO_DEADLINE,
    Deadline,
    drafting,
    fingerprint,
    remove_abandoned_drafts,
    tabulate,
)
from maculens.datasets.cases import Case, in_split, witnesses
from maculens.errors import TrainingError
from maculens.validation.calibration import calibrate
from maculens.validation.predictions import predict
from maculens.validation.report import model_card, write_report
from maculens_training.data.adaptation import with_own_provenance
from maculens_training.data.index import Tables, index_tables
from maculens_training.data.targets import describe_soft_labels, with_assumptions, with_soft_labels
from maculens_training.export.bundle import check_agreement, export_graphs, trunk_graph
from maculens_training.export.onnx_graph import round_weights
from maculens_training.gate.checks import unfitted_checks, with_limits
from maculens_training.gate.examples import plan_examples, summarise
from maculens_training.gate.network import Gate, fit_gate
from maculens_training.model import checkpoints
from maculens_training.model.expansions import blocks_of
from maculens_training.model.inheritance import can_mix, mix, read_network
from maculens_training.model.loop import Fitted, fit
from maculens_training.model.network import Network
from maculens_training.model.processes import process_group
from maculens_training.model.pruning import prune
from maculens_training.recipes.schema import Recipe, read_recipe

_LIMITS = {
    "refused",
    "caught",
    "foreign_margin",
    "distance_margin",
    "unknown_margin",
}  # of the gate: set by `calibrate`


def train_bundle(
    recipe: Recipe,
    tables: Tables,
    out: Path,
    *,
    report_split: str | None = None,
    start_from: Path | None = None,
    teachers: Sequence[Path] = (),
    deadline: Deadline = NO_DEADLINE,
) -> Path | None:
    """Leave a checkpoint, a bundle and its report in `out`, and return the bundle's folder.

    Of several processes, only the first goes on after training. The others return None.
    """
    stages, start = out / "stages", start_from or (recipe.start_from and Path(recipe.start_from))
    remove_abandoned_drafts(stages)
    earlier = read_network(start) if start else None
    if earlier and earlier.recipe.modality != recipe.modality:
        raise TrainingError(f"{start} does not read {recipe.modality} images.")
    if earlier and start_from and not start_from.is_file():  # what belongs to a bundle's weights
        design = {n: getattr(earlier.recipe, n) for n in ("network", "preprocessing", "maps")}
        recipe = Recipe.model_validate(dict(recipe) | design)
    elif earlier:
        pruned = recipe.network.model_copy(update={"expansions": earlier.recipe.network.expansions})
        recipe = recipe.model_copy(update={"network": pruned})
    with process_group() as process:
        with process.first_then_others():
            indexed = index_tables(recipe, tables, out, deadline, narrow=not teachers)
            everything = indexed.cases + indexed.graded
            recipe = with_own_provenance(
                indexed.recipe, everything, earlier.recipe if earlier else None
            )
            if recipe.keep_start and not (earlier and can_mix(recipe, earlier.recipe)):
                raise TrainingError("keep_start needs a start with this network and each finding.")
            if recipe.pruning:  # a mistake in it must not wait for the end of training
                blocks_of(Network(recipe), len(recipe.pruning.expansions))
            training = [
                with_assumptions(c, recipe) for c in in_split(indexed.cases, *recipe.rows.fit_on)
            ]
            training = with_soft_labels(training, recipe, stages, deadline)
        measured = [with_assumptions(case, recipe, certain_only=True) for case in indexed.cases]
        validation = in_split(measured, *recipe.rows.calibrate_on)
        split = report_split or ("test" if any(c.split == "test" for c in measured) else "val")
        reported = in_split(measured, split)
        taught_by = [*map(read_network, teachers)] or _teachers(recipe, training, stages, deadline)
        fitted = fit(
            recipe,
            training,
            stages,
            start_from=earlier,
            teachers=taught_by,
            validation=validation,
            deadline=deadline,
        )
        if earlier and recipe.keep_start:
            fitted = _mix_stage(fitted, earlier)
        fitted = prune(fitted, training, validation, deadline)
    if process.rank > 0:
        return None
    shutil.copyfile(fitted.checkpoint, out / "checkpoint.pt")
    if indexed.split_by_patient:
        _write_split(indexed.cases, out / "split.csv")
    round_weights(fitted.network)
    fit_on = [c for c in measured + indexed.graded if c.split in recipe.rows.fit_on]
    graphs = export_stage(fitted, *_gate_stage(fitted, fit_on, deadline), validation)
    bundle = Bundle(graphs, Runtime(threads=1))
    graded = [case for case in indexed.graded if case.split in recipe.rows.calibrate_on]
    manifest = _calibrate_stage(bundle, recipe, validation, graded, stages, deadline)
    origins = {
        "teachers": list(dict.fromkeys(each.recipe.network.trunk for each in taught_by)),
        "started_from": earlier and f"{earlier.recipe.name} {earlier.recipe.version}",
        "keep_start": recipe.keep_start,
        "pruning": recipe.pruning and recipe.pruning.model_dump(mode="json"),
        "soft_labels": describe_soft_labels(recipe),
        "split_by_patient": indexed.split_by_patient,
        "witnesses": witnesses(training),
    }
    manifest = manifest.model_copy(update={"training": manifest.training | origins})
    report = _report_stage(bundle, manifest, recipe, reported, split, stages, deadline)
    return _publish(graphs, report, manifest, out)


def _teachers(recipe: Recipe, cases: list[Case], stages: Path, deadline: Deadline) -> list[Network]:
    """Each with the student's findings and input."""
    shared = {n: getattr(recipe, n) for n in ("vocabulary", "assumptions", "preprocessing")}
    recipes = (read_recipe(name).model_copy(update=shared) for name in recipe.teachers)
    return [fit(each, cases, stages, deadline=deadline).network for each in recipes]


def _mix_stage(fitted: Fitted, earlier: Network) -> Fitted:
    network, share = fitted.network, fitted.network.recipe.keep_start
    mix(network, earlier, share)
    path = fitted.checkpoint.with_name(f"mix-{fingerprint(fitted.checkpoint.name, share)}.pt")
    if not path.exists():
        checkpoints.save(path, {"average": network}, network.recipe, 0)
    return Fitted(network, path)


def _gate_stage(fitted: Fitted, cases: list[Case], deadline: Deadline) -> tuple[Gate | None, str]:
    recipe = fitted.network.recipe
    if not recipe.gate:
        return None, ""
    plan = plan_examples(cases, recipe)
    name = fingerprint(
        fitted.checkpoint.name,
        recipe.gate.model_dump(mode="json", exclude=_LIMITS),
        [(each.case.content, dict(each.case.cells), each.kind) for each in plan],
        __version__,
    )
    path = fitted.checkpoint.with_name(f"gate-{name}.pt")
    if not path.exists():
        trunk, examples = (
            Runtime(threads=1).open(trunk_graph(fitted.network)),
            path.with_suffix(".npz"),
        )
        table = tabulate(examples, plan, lambda e: summarise(e, trunk, recipe), "Gate", deadline)
        with drafting(path) as draft, draft.open("wb") as file:
            torch.save(round_weights(fit_gate(table, recipe)).state_dict(), file)
        examples.unlink()
    state = torch.load(path, weights_only=True)
    gate = Gate(len(state["mean"]), recipe)
    gate.load_state_dict(state)
    return gate.eval(), name


def export_stage(fitted: Fitted, gate: Gate | None, gate_name: str, samples: list[Case]) -> Path:
    """A folder of graphs that agree with torch, under a manifest with neutral thresholds."""
    network, recipe = fitted.network, fitted.network.recipe
    design = recipe.model_dump(mode="json", exclude={"calibration", "limits", "gate"})
    checks = unfitted_checks(recipe) if gate else ()
    name = fingerprint(fitted.checkpoint.name, gate_name, checks, design, __version__)
    if not (folder := fitted.checkpoint.with_name(f"export-{name}")).exists():
        with drafting(folder) as draft:
            draft.mkdir()
            write_manifest(draft, manifest := export_graphs(network, gate, draft))
            images = [
                c.prepared(recipe.preprocessing) for c in samples[:: max(len(samples) // 8, 1)]
            ]
            difference = check_agreement(network, gate, Bundle(draft, Runtime()), images)
            training = manifest.training | {"onnx_difference": difference}
            write_manifest(draft, manifest.model_copy(update={"training": training}))
    return folder


def _calibrate_stage(
    bundle: Bundle,
    recipe: Recipe,
    cases: list[Case],
    graded: list[Case],
    stages: Path,
    deadline: Deadline,
) -> Manifest:
    settings = recipe.model_dump(mode="json", include={"calibration", "gate"})
    name = fingerprint(bundle.sha256, settings, _labelled(cases + graded))
    if not (path := stages / f"calibrate-{name}.json").exists():
        seen, manifest = predict(bundle, cases, stages, deadline), bundle.manifest
        if recipe.gate:
            scores = predict(bundle, cases + graded, stages, deadline).gate_scores
            checks = with_limits(manifest.gate, scores, cases + graded, recipe.gate)
            manifest = manifest.model_copy(update={"gate": checks})
        with drafting(path) as draft:
            draft.write_text(
                calibrate(manifest, seen, recipe.calibration).model_dump_json(), "utf-8"
            )
    return Manifest.model_validate_json(path.read_bytes())


def _report_stage(
    bundle: Bundle,
    manifest: Manifest,
    recipe: Recipe,
    cases: list[Case],
    split: str,
    stages: Path,
    deadline: Deadline,
) -> Path:
    """A folder with the report, the model card, and the manifest with its measured quality."""
    name = fingerprint(manifest, recipe.limits, split, _labelled(cases))
    if not (folder := stages / f"report-{name}").exists():
        with drafting(folder) as draft:
            figures = write_report(bundle, manifest, cases, split, draft, stages, deadline=deadline)
            manifest = manifest.model_copy(update={"quality": figures.headline()})
            write_manifest(draft, manifest)
            (draft / "README.md").write_text(model_card(manifest, figures, recipe.limits), "utf-8")
    return folder


def _labelled(cases: list[Case]) -> list[object]:
    return [
        (c.content, c.patient, dict(c.cells), c.labels.tolist(), [*map(c.mask_content, c.masks)])
        for c in cases
    ]


def _publish(graphs: Path, report: Path, manifest: Manifest, out: Path) -> Path:
    """The manifest goes last, so a copy that was cut short fails its checksums."""
    folder = out / manifest.name
    folder.mkdir(exist_ok=True)
    for path in (
        *(graphs / name for name in manifest.checksums),
        report / "README.md",
        report / MANIFEST,
    ):
        shutil.copyfile(path, folder / path.name)
    for name in ("report.html", "report.json"):
        shutil.copyfile(report / name, out / name)
    return folder


def _write_split(cases: list[Case], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ((case.image.absolute(), case.split) for case in cases)
        csv.writer(file).writerows([("image", "split"), *rows])
