"""`maculens train`: train, fit the gate, export, calibrate, evaluate."""

import shutil
from pathlib import Path

from maculens.evaluation.calibration import calibrate, observe
from maculens.evaluation.labels import Case, in_split, read_cases
from maculens.evaluation.report import evaluate_bundle, headline, model_card
from maculens.imaging.preparation import prepare
from maculens.inference.bundle import Bundle, write_manifest
from maculens.inference.manifest import Manifest
from maculens.inference.runtime import Runtime
from maculens_training.export import check_agreement, export_graphs
from maculens_training.gate.fitting import Gate, fit_gate, make_examples, with_limits
from maculens_training.graphs import round_weights
from maculens_training.loop import fit, read_network
from maculens_training.network import Encoder, Network
from maculens_training.recipe import Recipe


def train_bundle(
    recipe: Recipe,
    table: Path,
    out: Path,
    *,
    report_split: str | None = None,
    start_from: Path | None = None,
    teacher: Path | None = None,
) -> Path:
    """Leave a checkpoint, a bundle and its report in `out`, and return the bundle's folder."""
    cases = read_cases(table, recipe.vocabulary)
    training, validation = in_split(cases, "train"), in_split(cases, "val")
    split = report_split or ("test" if any(case.split == "test" for case in cases) else "val")
    for case in [*training, *validation, *in_split(cases, split)]:
        case.picture()  # a damaged file should stop the run now, not after an hour

    # Built aside, so that an interrupted run leaves nothing uncalibrated to be served.
    draft, folder = out / ".draft", out / recipe.name
    draft.mkdir(parents=True, exist_ok=True)
    network = fit(
        recipe,
        training,
        out / "checkpoint.pt",
        start_from=read_network(start_from) if start_from else None,
        teacher=read_network(teacher) if teacher else None,
    )
    round_weights(network)
    gate = None
    if recipe.gate:
        examples = make_examples(Encoder(network), training, recipe, recipe.gate.examples)
        gate = round_weights(fit_gate(examples, recipe))
    manifest = build_bundle(network, gate, recipe, validation, draft)
    figures = evaluate_bundle(draft, table, split, out)
    write_manifest(draft, manifest.model_copy(update={"quality": headline(figures)}))
    (draft / "README.md").write_text(model_card(manifest, figures, recipe.limits), "utf-8")
    shutil.copytree(draft, folder, dirs_exist_ok=True)
    shutil.rmtree(draft)
    return folder


def build_bundle(
    network: Network, gate: Gate | None, recipe: Recipe, validation: list[Case], folder: Path
) -> Manifest:
    write_manifest(folder, export_graphs(network, gate, recipe, folder))
    bundle = Bundle(folder, Runtime("cpu"))
    spread = validation[:: max(len(validation) // 8, 1)]
    images = [prepare(case.picture(), recipe.preprocessing).pixels for case in spread]
    difference = check_agreement(network, gate, bundle, images)
    seen = observe(bundle, validation)
    manifest = calibrate(bundle.manifest, seen, recipe.calibration)
    changes: dict[str, object] = {"training": manifest.training | {"onnx_difference": difference}}
    if recipe.gate:
        changes["gate"] = with_limits(manifest.gate, seen.gate_scores, recipe.gate)
    manifest = manifest.model_copy(update=changes)
    write_manifest(folder, manifest)
    return manifest
