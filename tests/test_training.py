"""A small network is trained on drawn pictures, exported and served."""

import json
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from generated import RECIPE, encoded, fundus, write_table
from maculens import Analyzer
from maculens.cli import app
from maculens.errors import TrainingError
from maculens.evaluation.labels import in_split, read_cases
from maculens.imaging.preparation import prepare
from maculens.inference.maps import read_levels
from maculens_training import loop
from maculens_training.batches import Batches
from maculens_training.export import check_agreement
from maculens_training.loss import image_loss
from maculens_training.network import Network
from maculens_training.pipeline import build_bundle
from maculens_training.recipe import Recipe, read_recipe
from maculens_training.separation import transplant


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


def test_the_run_leaves_a_report_and_a_card(run):
    figures = json.loads((run / "report.json").read_text())
    assert figures["sources"]["all"]["findings"]["amd"]["auc_of_read"] > 0.95
    assert "&lt;b&gt;drawn" in (run / "report.html").read_text()
    assert "| all | amd | 12/12 |" in (run / "toy" / "README.md").read_text()


def test_the_graphs_name_no_source_file(run):
    assert not any(b".py" in path.read_bytes() for path in (run / "toy").glob("*.onnx"))


def test_a_network_that_differs_from_its_graphs_is_caught(run, cases):
    recipe = recipe_with()
    pixels = prepare(cases[0].picture(), recipe.preprocessing).pixels
    with pytest.raises(TrainingError, match="disagree"):
        check_agreement(Network(recipe).eval(), None, Analyzer(run).bundles["toy"], [pixels])


def test_an_interrupted_run_resumes_to_the_same_weights(cases, tmp_path, monkeypatch):
    recipe = recipe_with(schedule={"epochs": 2})
    whole = loop.fit(recipe, cases[:16], tmp_path / "whole.pt")
    original = Batches.__getitem__

    def interrupted(self, step):
        if step == 3:
            raise KeyboardInterrupt
        return original(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "__getitem__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            loop.fit(recipe, cases[:16], tmp_path / "cut.pt")
    assert torch.load(tmp_path / "cut.pt")["step"] == 2
    resumed = loop.fit(recipe, cases[:16], tmp_path / "cut.pt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_a_checkpoint_of_another_recipe_is_refused(run, cases, tmp_path):
    checkpoint = tmp_path / "checkpoint.pt"
    shutil.copy(run / "checkpoint.pt", checkpoint)
    with pytest.raises(TrainingError, match="another recipe"):
        loop.fit(recipe_with(schedule={"epochs": 3}), cases, checkpoint)


def test_a_student_learns_from_a_teacher_with_no_labels(run, cases, tmp_path):
    teacher = loop.read_network(run / "checkpoint.pt")
    blank = [replace(case, labels=case.labels * np.nan, masks={}) for case in cases]
    student = loop.fit(recipe_with(), blank, tmp_path / "c.pt", teacher=teacher)
    steps = recipe_with().preprocessing
    pixels = torch.tensor(np.array([prepare(case.picture(), steps).pixels for case in cases]))
    said = student(student.normaliser(pixels))[0][:, 0] > 0
    assert np.mean(said.numpy() == [case.labels[0] for case in cases]) > 0.9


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
        "trunk": "test_resnet",
    }
    recipe = recipe_with(network=design, schedule={"epochs": 1}, gate=None)
    build_bundle(loop.fit(recipe, cases[:16], tmp_path / "c.pt"), None, recipe, cases[:4], tmp_path)
    analysis = Analyzer(tmp_path).analyze(cases[0].image)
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
    assert Batches([case], recipe)[0].labels[0].tolist() == [1, 0]


def test_training_sees_the_pixels_that_the_service_sees(cases):
    still = {"rotation": 0, "zoom": 0, "stretch": 0, "shift": 0, "effects": {}}
    recipe = recipe_with(augmentation=still)
    served = prepare(cases[1].picture(), recipe.preprocessing).pixels
    for pixels in Batches(cases[1:2], recipe)[0].pixels.numpy():
        assert np.array_equal(pixels, served) or np.array_equal(pixels[:, ::-1], served)
