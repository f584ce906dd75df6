"""A trunk loses channels, and still answers as it did."""

import json
import tomllib

import numpy as np
import pytest
import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

from generated import RECIPE, encoded, fundus, write_table
from maculens import Analyzer
from maculens.errors import TrainingError
from maculens.imaging.decoding import decode
from maculens.imaging.preparation import prepare
from maculens_training.data.index import Tables
from maculens_training.model import pruning
from maculens_training.model.channel_choice import Moments
from maculens_training.model.checkpoints import read_checkpoint
from maculens_training.model.expansions import blocks_of, narrow
from maculens_training.model.inheritance import read_network
from maculens_training.recipes.schema import Recipe
from maculens_training.stages import train_bundle

WIDTHS = [16, 999]  # the last block has fewer already


def recipe_with(widths=None, **schedule):
    fields = tomllib.loads(RECIPE) | {"gate": False}
    fields["network"] |= {"trunk": "test_efficientnet", "stages": [3, 4]}
    fields["schedule"] |= schedule
    imitation = {"epochs": 24, "batch": 8, "trunk_rate": 1e-3, "averaging": 0.8}
    imitation |= {"frozen_statistics": True, "frozen": "^head"}
    rounds = [imitation, imitation | {"epochs": 1, "second_view": 1.5, "trunk_rate": 1e-4}]
    settings = widths and {"expansions": widths, "images": 16, "rounds": rounds}
    return Recipe(**fields, pruning=settings)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    train_bundle(recipe_with(WIDTHS), Tables(table), out := tmp_path_factory.mktemp("run"))
    return out


def widths_in(network):
    return [len(block.conv_pw.weight) for block in blocks_of(network, len(WIDTHS))]


def test_the_pruned_bundle_is_narrower_and_serves_right_answers(run):
    assert widths_in(read_network(run / "toy")) == [16, 192]
    analyzer = Analyzer(run)
    sick = analyzer.analyze(encoded(fundus(900, spot=(0.35, 0.65))), explain=True)
    well = analyzer.analyze(encoded(fundus(901)))
    assert (sick.diagnosis.label, well.diagnosis.label) == ("amd", "normal")
    assert sick.explanation.label == "amd"
    recorded = json.loads((run / "toy" / "manifest.json").read_text())["training"]
    assert (recorded["schedule"]["epochs"], recorded["pruning"]["rounds"][0]["epochs"]) == (12, 24)


@torch.no_grad()
def test_imitation_brings_the_answers_back(run):
    def stage(name):
        return read_checkpoint(
            min(run.glob(f"stages/{name}-*.pt"), key=lambda p: p.stat().st_mtime)
        )

    files = [encoded(fundus(n, spot=(0.4, 0.6) if n % 2 else None)) for n in range(900, 920)]
    steps = recipe_with().preprocessing
    pixels = torch.tensor(np.array([prepare(decode(file), steps).pixels for file in files]))
    whole, cut, pruned = (n(n.normaliser(pixels))[0] for n in map(stage, ("fit", "cut", "prune")))
    assert (pruned - whole).abs().mean() < 0.7 * (cut - whole).abs().mean()


def test_a_finished_run_prunes_nothing_again(run, table, monkeypatch):
    before = {*run.glob("stages/*")}
    monkeypatch.delattr(pruning, "measure")
    train_bundle(recipe_with(WIDTHS), Tables(table), run)
    assert {*run.glob("stages/*")} == before


@pytest.mark.parametrize("widths", [None, WIDTHS])
def test_a_run_goes_on_from_a_pruned_start(run, table, tmp_path, widths):
    recipe = recipe_with(widths, epochs=1).model_copy(update={"start_from": str(run / "toy")})
    train_bundle(recipe, Tables(table), tmp_path)
    assert widths_in(read_network(tmp_path / "toy")) == [16, 192]
    assert not [*tmp_path.glob("stages/cut-*")]


def test_the_wrong_number_of_widths_is_refused_before_training(table, tmp_path):
    with pytest.raises(TrainingError, match="has 2 inverted residual blocks"):
        train_bundle(recipe_with([8]), Tables(table), tmp_path)
    assert not [*tmp_path.glob("stages/fit-*")]


def cut_by_one(block, images, pull):
    """Measure a block on the images, with that gradient at each place, and take a channel out."""
    moments = Moments(block)
    hooks = [
        block.conv_pwl.register_forward_hook(
            lambda _, read, wrote: moments.add(read[0], pull.expand_as(wrote))
        ),
        block.se.conv_reduce.register_forward_pre_hook(
            lambda _, read: moments.pooled.append(read[0].flatten(1))
        ),
    ]
    for image in images:
        block(image[None])
    for hook in hooks:
        hook.remove()
    moments.cut_to(len(block.conv_pw.weight) - 1)


@torch.no_grad()
def test_a_channel_that_repeats_another_goes_at_no_cost():
    torch.manual_seed(0)
    block = InvertedResidual(4, 4, exp_ratio=2, se_layer=SqueezeExcite).eval()
    for layer in (block.conv_pw, block.conv_dw, block.se.conv_expand):
        for tensor in layer.parameters():
            tensor[5] = tensor[2]
    images = 30 * torch.randn(40, 4, 8, 8) + 20 * torch.randn(40, 4, 1, 1)
    before = block(images) - images
    cut_by_one(block, images, torch.ones(1))
    assert len(block.conv_pw.weight) == 7
    assert (block(images) - images - before).std() < 0.02 * before.std()


@torch.no_grad()
def test_a_faint_channel_stays_if_the_answer_hangs_on_its_one_place():
    block = InvertedResidual(2, 2, dw_kernel_size=1, se_layer=SqueezeExcite).eval()
    narrow(block, torch.arange(2))
    block.conv_pw.weight[..., 0, 0] = block.conv_pwl.weight[..., 0, 0] = torch.eye(2)
    block.conv_dw.weight[:], block.se.conv_expand.weight[:], block.se.conv_expand.bias[:] = 1, 0, 9
    torch.manual_seed(0)
    images, pull = torch.rand(20, 2, 16, 16), torch.zeros(16, 16)
    pull[3, 3] = 1
    images[:, 1] = 2 * pull * (torch.arange(20) % 2)[:, None, None]
    cut_by_one(block, images, pull)
    assert block.conv_pw.weight.flatten().tolist() == [0, 1]
