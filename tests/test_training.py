"""A small network is trained on drawn pictures, exported and served."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from generated import RECIPE, b_scan, encoded, fundus, write_table
from maculens import Analyzer
from maculens.cli import app
from maculens.datasets import artefacts
from maculens.datasets.cases import Case, in_split
from maculens.datasets.labels import read_cases
from maculens.documents.maps import read_levels
from maculens.errors import LabelError, OutOfTime, TrainingError
from maculens_training import stages
from maculens_training.data.anomalies import with_anomaly
from maculens_training.data.augmentation import augment
from maculens_training.data.batches import Batches, chances_of
from maculens_training.data.crops import cut_crops, transplant
from maculens_training.data.index import Tables
from maculens_training.data.targets import with_assumptions, with_soft_labels
from maculens_training.export.bundle import check_agreement
from maculens_training.model import checkpoints, loop
from maculens_training.model.distillation import tiled_cells
from maculens_training.model.inheritance import can_mix, mix, read_network
from maculens_training.model.loss import exclusive_loss, image_loss
from maculens_training.model.network import Network
from maculens_training.recipes.schema import Recipe, read_recipe
from maculens_training.stages import export_stage, train_bundle
from processes import free_port


def recipe_with(**sections):
    fields = tomllib.loads(RECIPE)
    for name, changes in sections.items():
        fields[name] = fields.get(name, {}) | changes if isinstance(changes, dict) else changes
    return Recipe(**fields)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def cases(table):
    return in_split(read_cases(table, recipe_with().vocabulary), "train")


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    (out / "recipe.toml").write_text(RECIPE)
    arguments = ["train", str(out / "recipe.toml"), "--labels", str(table), "--out", str(out)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return out


def test_the_trained_bundle_serves_right_answers(run, make_client):
    client = make_client(models=run)
    sick, well, foreign = (
        client.post("/v1/analyze", content=encoded(picture)).json()
        for picture in (
            fundus(900, spot=(0.35, 0.65)),
            fundus(901),
            Image.new("RGB", (99, 99), "teal"),
        )
    )
    assert (sick["diagnosis"]["label"], well["diagnosis"]["label"]) == ("amd", "normal")
    assert sick["lesions"]["drusen"]["map"]["peak"] == pytest.approx((45, 83), abs=20)
    assert foreign["status"] == "unsupported"


def test_the_explanation_lies_on_the_spot(run):
    explanation = (
        Analyzer(run).analyze(encoded(fundus(900, spot=(0.35, 0.65))), explain=True).explanation
    )
    heat = np.asarray(read_levels(explanation))
    assert (explanation.label, heat.shape) == ("amd", (64, 64))
    assert heat[34:50, 14:30].mean() > 3 * heat.mean()


def test_an_explanation_can_start_from_a_level_of_the_trunk(run, cases, tmp_path):
    recipe = recipe_with(maps={"explained_level": 0})
    network = checkpoints.read_checkpoint(run / "checkpoint.pt", recipe)
    folder = export_stage(loop.Fitted(network, tmp_path / "fit.pt"), None, "", cases[:2])
    analysis = Analyzer(folder).analyze(encoded(fundus(900, spot=(0.35, 0.65))), explain=True)
    heat = np.asarray(read_levels(analysis.explanation))
    assert heat.shape == (16, 16)
    assert heat[8:13, 3:8].mean() > 3 * heat.mean()


def test_outlines_put_a_maps_peak_on_its_lesion_with_no_label(cases, tmp_path):
    recipe = recipe_with(crops=False, outlines={"sources": 6}, schedule={"epochs": 6})
    unlabelled = [replace(case, labels=case.labels * np.nan) for case in cases]
    network = loop.fit(recipe, unlabelled, tmp_path).network
    pixels = torch.tensor(np.asarray(fundus(900, spot=(0.35, 0.65), side=64))[None])
    row, column = divmod(int(network(network.normaliser(pixels))[1][0, 1].argmax()), 8)
    assert (row, column) == pytest.approx((4.7, 2.3), abs=1)


def test_the_run_leaves_a_report_and_a_card(run):
    figures = json.loads((run / "report.json").read_text())
    assert figures["sources"]["all"]["findings"]["amd"]["auc_of_read"] > 0.95
    assert "&lt;b&gt;drawn" in (run / "report.html").read_text()
    assert "| all | amd | 12/12 |" in (run / "toy" / "README.md").read_text()


def test_the_graphs_name_no_source_file(run):
    assert not any(b".py" in path.read_bytes() for path in (run / "toy").glob("*.onnx"))


def test_a_network_that_differs_from_its_graphs_is_caught(run, cases):
    recipe = recipe_with()
    pixels = cases[0].prepared(recipe.preprocessing)
    with pytest.raises(TrainingError, match="disagree"):
        check_agreement(Network(recipe).eval(), None, Analyzer(run).bundles["toy"], [pixels])


class After:
    """A deadline that passes once it has been asked this often."""

    def __init__(self, times):
        self.times = times

    @property
    def passed(self):
        self.times -= 1
        return self.times < 0

    check = artefacts.Deadline.check


def test_a_run_that_is_stopped_or_killed_resumes_to_the_same_weights(cases, tmp_path, monkeypatch):
    recipe, original = recipe_with(schedule={"epochs": 3}), Batches.__getitem__
    whole = loop.fit(recipe, cases[:16], tmp_path / "whole").network
    with pytest.raises(OutOfTime):
        loop.fit(recipe, cases[:16], tmp_path, deadline=After(0))

    def killed(self, step):
        if step == 3:
            raise KeyboardInterrupt
        return original(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "__getitem__", killed)
        patch.setattr(loop, "SAVE_EVERY", 0)
        with pytest.raises(KeyboardInterrupt):
            loop.fit(recipe, cases[:16], tmp_path)
    assert torch.load(next(tmp_path.glob("*.unfinished")))["step"] == 3  # within an epoch
    resumed = loop.fit(recipe, cases[:16], tmp_path).network
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_work_on_many_items_goes_on_where_it_stopped(tmp_path):
    def work(item):
        return {"square": item**2, "run": run}

    run = 1
    with pytest.raises(OutOfTime):
        artefacts.tabulate(tmp_path / "a.npz", range(9), work, "", After(3))
    run = 2
    table = artefacts.tabulate(tmp_path / "a.npz", range(9), work, "")
    assert (table["square"][-1], table["run"].tolist()) == (64, [1] * 4 + [2] * 5)


def test_all_that_shapes_the_weights_is_in_a_runs_name(cases):
    recipe, (one, two) = recipe_with(), (Network(recipe_with()) for _ in range(2))
    flipped = [replace(case, labels=1 - case.labels) for case in cases]
    swapped = [replace(cases[0], digest="another"), *cases[1:]]
    runs = [
        (recipe, cases, [None]),
        (recipe, flipped, [None]),
        (recipe, swapped, [None]),
        (recipe_with(schedule={"epochs": 3}), cases, [None]),
        (recipe, cases, [one]),
        (recipe, cases, [two]),
        (recipe, cases, [None, one]),
    ]
    assert len({checkpoints.run_name(*each) for each in runs}) == len(runs)
    assert checkpoints.run_name(recipe_with(version="2"), cases, [None]) == checkpoints.run_name(
        *runs[0]
    )


def test_a_copied_cache_stands_in_for_the_labels_and_only_what_changed_is_redone(
    run, tmp_path, monkeypatch
):
    for name in ("cache", "stages"):
        shutil.copytree(run / name, tmp_path / name)
    before = {path.name for path in (tmp_path / "stages").iterdir()}
    kinds = {"index", "fit", "gate", "export", "predict", "control", "calibrate", "report"}
    assert {name.partition("-")[0] for name in before} == kinds
    monkeypatch.setattr(Case, "opened", None)  # no original is read
    monkeypatch.setattr(stages.Bundle, "sample", None)  # and no prediction is made again
    train_bundle(
        recipe_with(calibration={"disease_cleared": 0.2}), Tables(tmp_path / "cache"), tmp_path
    )
    after = {path.name for path in (tmp_path / "stages").iterdir()}
    assert {name.partition("-")[0] for name in after - before} == {"calibrate", "report"}
    with pytest.raises(LabelError, match="another recipe's input"):
        train_bundle(recipe_with(preprocessing={"width": 32}), Tables(tmp_path / "cache"), tmp_path)


def test_minutes_stop_the_command_cleanly(run, table, tmp_path):
    arguments = ["train", str(run / "recipe.toml"), f"--labels={table}", f"--out={tmp_path}"]
    ended = CliRunner().invoke(app, [*arguments, "--minutes=0"], catch_exceptions=False)
    assert (ended.exit_code, "same command" in ended.stdout) == (0, True)


def test_each_sources_validation_figures_appear_during_a_run(cases, tmp_path, capsys):
    named = [replace(case, cells={"source": "ab"[n // 2 % 2]}) for n, case in enumerate(cases[:16])]
    loop.fit(recipe_with(schedule={"epochs": 1}), cases[:16], tmp_path, validation=named)
    assert re.search(r"a: amd \d.*\n.*b: amd \d", capsys.readouterr().out)


def test_sampling_balances_sources_as_well_as_labels():
    sources = ["large"] * 400 + ["small"] * 100
    made = [Case(None, "", str(n), np.zeros(2), {"source": s}) for n, s in enumerate(sources)]
    shares = [
        chances_of(made, recipe_with(schedule={"balance": b}))[400:].sum() for b in (0, 0.5, 1)
    ]
    assert shares == pytest.approx([1 / 5, 1 / 3, 1 / 2])


def test_a_teachers_stored_predictions_fill_only_the_blanks(run, cases, tmp_path):
    recipe = recipe_with(soft_labels={"teacher": str(run / "toy"), "findings": ["drusen"]})
    given = [
        replace(case, labels=np.array([np.nan, np.nan if n else 0.25]))
        for n, case in enumerate(cases)
    ]
    labels = np.array(
        [c.labels for c in with_soft_labels(given, recipe, tmp_path, artefacts.NO_DEADLINE)]
    )
    assert (labels[0, 1], np.isnan(labels[:, 0]).all(), len([*tmp_path.glob("teach-*")])) == (
        0.25,
        True,
        1,
    )
    assert np.mean((labels[1:, 1] > 0.5) == [case.labels[0] for case in cases[1:]]) > 0.9


def test_a_new_disease_takes_a_column_and_a_recipe(table, tmp_path):
    rows = table.read_text().replace("amd", "naevus", 1)
    (own := table.with_name("naevus.csv")).write_text(rows)
    (tmp_path / "r.toml").write_text(
        RECIPE
        + 'classes.naevus = { display = "Naevus", definition = "A spot.", priority = "routine" }'
    )
    bundle = train_bundle(
        read_recipe(str(tmp_path / "r.toml"), ["gate=false"]), Tables(own), tmp_path
    )
    analysis = Analyzer(bundle).analyze(encoded(fundus(900, spot=(0.35, 0.65))))
    assert (analysis.diagnosis.label, analysis.referral.sentence[:6]) == ("naevus", "Naevus")


def test_a_drawn_disease_changes_the_retina_and_leaves_a_blank_scan_alone():
    scan = np.asarray(b_scan(size=(384, 320)))[..., None]
    changes = [
        np.abs(with_anomaly(scan, np.random.default_rng(n)) - scan.astype(int)) > 40
        for n in range(9)
    ]
    assert all(0.001 < change.mean() < 0.2 for change in changes)
    assert with_anomaly(scan * 0, np.random.default_rng(0)) is None


def test_a_student_learns_from_a_teacher_with_no_labels(run, cases, tmp_path):
    teacher = read_network(run / "checkpoint.pt")
    blank = [replace(case, labels=case.labels * np.nan, masks={}) for case in cases]
    student = loop.fit(
        recipe_with(schedule={"blends": 0.2}), blank, tmp_path, teachers=[teacher] * 2
    ).network
    steps = recipe_with().preprocessing
    pixels = torch.tensor(np.array([case.prepared(steps).pixels for case in cases]))
    said = student(student.normaliser(pixels))[0][:, 0] > 0
    assert np.mean(said.numpy() == [case.labels[0] for case in cases]) > 0.9


def test_a_recipe_trains_its_teachers_first_and_names_them(table, tmp_path):
    (tmp_path / "big.toml").write_text(RECIPE.replace("test_convnext", "test_convnext2"))
    recipe = recipe_with(teachers=[str(tmp_path / "big.toml")] * 2, gate=None, crops=None)
    card = (train_bundle(recipe, Tables(table), tmp_path) / "README.md").read_text()
    assert "the same images: `test_convnext2`." in card
    assert len([*tmp_path.glob("stages/fit-*.pt")]) == 2


def test_a_composite_gains_the_lesion_and_its_name():
    healthy, donor = np.asarray(fundus(1, side=448)), np.asarray(fundus(2, side=448)).copy()
    mask = np.zeros((448, 448), bool)
    mask[200:208, 150:158] = True
    donor[mask] = (255, 240, 130)
    pixels, copied = transplant(healthy, donor, {"drusen": mask}, np.random.default_rng(0))
    assert (copied, healthy[..., 1].max(), pixels[..., 1].max() > 180) == (["drusen"], 90, True)


def test_a_recipe_extends_another(tmp_path):
    (tmp_path / "r.toml").write_text('extends = "oct"\nschedule.epochs = 1\n')
    extended, base = read_recipe(str(tmp_path / "r.toml")), read_recipe("oct")
    assert extended.schedule == base.schedule.model_copy(update={"epochs": 1})
    assert extended.vocabulary == base.vocabulary


def test_a_max_network_without_dropout_diagnoses_by_its_lesion(cases, tmp_path):
    design = {
        "diagnosis": "max",
        "class_maps": False,
        "top_k": 1,
        "dropout": 0,
        "context": 0,
        "trunk": "test_resnet",
    }
    recipe = recipe_with(network=design, schedule={"epochs": 1}, gate=None)
    folder = export_stage(loop.fit(recipe, cases[:16], tmp_path), None, "", cases[:4])
    analysis = Analyzer(folder).analyze(cases[0].image)
    assert analysis.classes["amd"].probability == analysis.lesions["drusen"].probability
    assert (analysis.passes, analysis.classes["amd"].map) == (1, None)


@pytest.mark.parametrize("name", ["fundus", "oct"])
def test_blank_labels_give_no_gradient(name):
    recipe = read_recipe(name)
    count = len(recipe.vocabulary.findings)
    logits = torch.zeros(2, count, requires_grad=True)
    cells = torch.zeros(2, count, 64, requires_grad=True)
    labels = torch.stack([torch.eye(count)[0], torch.full((count,), torch.nan)])
    image_loss(logits, cells, labels, recipe).backward()
    assert logits.grad[0].abs().min() > 0
    assert not logits.grad[1].any()
    assert not cells.grad[1].any()


def test_assumptions_fill_only_blanks(cases):
    recipe = recipe_with(
        assumptions=[{"source_label": ".*drawn.*", "labels": {"amd": 0, "drusen": 0}}]
    )
    case = replace(cases[0], labels=np.array([1, np.nan], np.float32))
    assert with_assumptions(case, recipe).labels.tolist() == [1, 0]
    assert np.isnan(with_assumptions(case, recipe, certain_only=True).labels[1])


def test_training_sees_the_pixels_that_the_service_sees(cases):
    still = {"rotation": 0, "zoom": 0, "stretch": 0, "shift": 0, "effects": {}}
    recipe = recipe_with(augmentation=still)
    served = cases[1].prepared(recipe.preprocessing).pixels
    for pixels in Batches(cases[1:2], recipe)[0].pixels.numpy():
        assert np.array_equal(pixels, served) or np.array_equal(pixels[:, ::-1], served)


def test_a_mask_moves_with_its_image_and_labels_each_crop():
    torch.manual_seed(0)
    masks = torch.zeros(4, 2, 96, 128, dtype=torch.bool)
    masks[:, 0, 30:44, 70:84] = True
    settings = recipe_with(augmentation={"rotation": 40, "shear": 0.1}).augmentation
    settings = settings.model_copy(update={"effects": {"bend": 1}})
    rng, levels = np.random.default_rng(0), masks.permute(0, 2, 3, 1).byte().numpy() * 255
    pairs = [augment(each[..., :1].copy(), settings, rng, each) for each in levels]
    pixels, moved = (torch.tensor(np.array(part)) for part in zip(*pairs, strict=True))
    moved = moved.permute(0, 3, 1, 2) > 96
    assert not torch.equal(moved, masks)
    assert torch.equal(moved[:, 0], pixels[..., 0] > 96)
    known = torch.tensor([[True, False]] * 4)
    crops, labels = cut_crops(moved[:, :1].float(), moved, known, 32, 25)
    areas = crops.sum((1, 2, 3))
    assert set(labels[areas == 0, 0].tolist()) == {0}
    assert set(labels[areas > 3, 0].tolist()) == {1}
    assert labels[:, 1].isnan().all()


@pytest.mark.parametrize("size", [32, 48, 64])
def test_tiles_are_put_back_where_they_came_from(size):
    def pooling(images):
        return None, torch.nn.functional.avg_pool2d(images, 16).flatten(2)

    torch.manual_seed(size)
    images = torch.rand(2, 3, 80, 128)
    for _ in range(4):
        assert torch.equal(tiled_cells(pooling, images, size, 40), pooling(images)[1])


@torch.no_grad()
def test_passes_over_the_contenders_equal_passes_over_every_cell(run):
    network = read_network(run / "checkpoint.pt")
    pixels = torch.tensor(np.asarray(fundus(900, spot=(0.35, 0.65)))[None])
    features, _ = network.encode(network.normaliser(pixels))
    torch.manual_seed(0)
    masks = torch.nn.functional.dropout(torch.ones(50, 32), 0.3)
    (logits, cells), sampled = network.head(features, masks), network.head.sample(features, masks)
    torch.testing.assert_close(sampled, (logits, cells.mean(0)), atol=1e-4, rtol=0)


def test_a_bundle_gives_back_the_weights_of_its_run(run):
    stored, trained = (read_network(run / name) for name in ("toy", "checkpoint.pt"))
    torch.testing.assert_close(stored.state_dict(), trained.state_dict(), atol=1e-7, rtol=1e-3)


def test_two_processes_train_one_model(table, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", *launch, f"--master-port={free_port()}", "-m", "maculens"]
    command += ["train", tmp_path / "recipe.toml", "--labels", table, "--out", tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [*command, "--set=gate=false"], env=variables, capture_output=True, text=True, timeout=300
    )
    assert ended.stdout.count("The bundle is in") == 1, ended.stderr
    figures = json.loads((tmp_path / "report.json").read_text())
    assert figures["sources"]["all"]["findings"]["amd"]["auc"] > 0.95


@pytest.mark.parametrize("balanced", [True, False])
def test_processes_share_out_each_batch(cases, balanced):
    recipe = recipe_with(schedule={"balanced": balanced})
    whole = Batches(cases, recipe)[3].pixels
    for rank in (0, 1):
        assert torch.equal(Batches(cases, recipe, rank, 2)[3].pixels, whole[rank::2])


def test_blank_exclusive_classes_mean_any_one_of_them():
    logits, blank = torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.nan
    labels = ([1, 0, 0], [blank, blank, 0], [blank] * 3, [0.5, blank, 0])
    losses = [float(exclusive_loss(logits, torch.tensor([each]).float(), 0)) for each in labels]
    assert np.exp(np.negative(losses)) == pytest.approx([0.5, 0.8, 1, 0.8 * 0.5**0.5])


def test_a_share_of_the_first_weights_can_be_mixed_into_the_last(run, table, tmp_path):
    def trained(**changes):
        recipe = recipe_with(schedule={"epochs": 1}, gate=False, **changes)
        train_bundle(recipe, Tables(table), tmp_path, start_from=run / "checkpoint.pt")
        return read_network(tmp_path / "checkpoint.pt").head.maps.weight

    first, last = read_network(run / "checkpoint.pt").head.maps.weight, trained()
    assert not torch.allclose(first, last, atol=1e-4)
    torch.testing.assert_close(trained(keep_start=0.25), 0.25 * first + 0.75 * last)
    with pytest.raises(TrainingError, match="this network and each finding"):
        train_bundle(recipe_with(keep_start=0.25), Tables(table), tmp_path)


def test_weights_are_mixed_by_finding_where_one_was_dropped():
    lesions = tomllib.loads(RECIPE)["vocabulary"]["lesions"]
    wider = recipe_with(vocabulary={"lesions": {"scar": lesions["drusen"], **lesions}})
    earlier, network = Network(wider), Network(recipe_with())
    assert (can_mix(network.recipe, wider), can_mix(wider, network.recipe)) == (True, False)
    mix(network, earlier, 1)
    torch.testing.assert_close(network.head.maps.weight, earlier.head.maps.weight[[0, 2]])


def test_two_runs_may_draft_the_same_file_and_a_failed_one_leaves_nothing(tmp_path):
    with artefacts.drafting(path := tmp_path / "labels.json") as first:
        first.write_text("first")
        with artefacts.drafting(path) as second:
            second.write_text("second")
    with pytest.raises(FileExistsError), artefacts.drafting(tmp_path / "report") as folder:
        [folder.mkdir() for _ in "12"]
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "first")


def test_a_run_removes_the_drafts_of_one_that_was_killed_long_ago(tmp_path):
    old, recent = (tmp_path / f".draft-{name}-fit.pt" for name in "ab")
    for path in (old, recent, finished := tmp_path / "fit.pt"):
        path.touch()
    for path in (old, finished):
        os.utime(path, (0, 0))
    artefacts.remove_abandoned_drafts(tmp_path)
    assert {*tmp_path.iterdir()} == {recent, finished}
