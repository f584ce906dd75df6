"""What a training step is made of: its losses, its drawn examples and its shortcuts."""

import copy
import math

import numpy as np
import pytest
import torch

from generated import b_scan, fundus
from maculens_training.data.anomalies import beside_fovea
from maculens_training.data.augmentation import augment
from maculens_training.model import network as networks
from maculens_training.model.folding import fold_statistics
from maculens_training.model.heads import _mean_of_highest
from maculens_training.model.loss import binary_loss, outline_loss
from maculens_training.recipes.schema import Augmentation, read_recipe

STILL = {"rotation": 0, "zoom": 0, "stretch": 0, "shift": 0}


def test_folded_statistics_and_small_parts_give_the_same_gradients(monkeypatch):
    torch.manual_seed(0)
    plain = networks.Network(read_recipe("fundus", ["network.dropout = 0"])).double()
    images = torch.randn(3, 3, 64, 64).double()
    with torch.no_grad():
        for _ in range(3):
            plain.trunk(3 * images + 1)  # so that the statistics are not 0 and 1
    plain.keep_statistics(True)
    fold_statistics(folded := copy.deepcopy(plain))
    assert "forward" in vars(folded.trunk.backbone.blocks[3][0].conv_pw)
    plain.head.float(), folded.head.float()
    plain(images)[0].sum().backward()
    monkeypatch.setattr(networks, "CACHED_PIXELS", 64 * 64)
    folded(images)[0].sum().backward()
    ours, theirs = ([p.grad for p in each.trunk.parameters()] for each in (folded, plain))
    assert theirs[0].abs().max() > 0
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


def test_a_label_that_is_far_less_likely_than_a_wrong_one_is_let_go():
    logits = torch.tensor([0.0, -12.0], requires_grad=True)
    plain, robust = (
        torch.autograd.grad(binary_loss(logits, torch.ones(2), wrong=wrong), logits)[0]
        for wrong in (0, 0.01)
    )
    assert (robust / plain).tolist() == pytest.approx([0.98, 0], abs=1e-3)


def test_an_outline_raises_the_cells_that_it_touches_and_an_unknown_one_none():
    masks = torch.zeros(1, 3, 32, 48, dtype=torch.bool)
    masks[0, 0, 17, 31:33] = True
    cells = torch.zeros(1, 3, 6, requires_grad=True)
    outline_loss(cells, masks, torch.tensor([[True, True, False]])).backward()
    assert (-cells.grad[0].sign()).tolist() == [[-1, -1, -1, -1, 1, 1], [-1] * 6, [0] * 6]


def test_a_slice_beside_the_fovea_has_nothing_of_the_middle():
    scan = np.array(b_scan(size=(384, 320)))[..., None]
    marked = scan.copy()
    marked[:20, 170:214] = 60
    for seed in range(5):
        one, other = (beside_fovea(each, np.random.default_rng(seed)) for each in (scan, marked))
        assert np.array_equal(one, other)
        assert one.mean() == pytest.approx(scan.mean(), rel=0.2)
        assert not np.array_equal(one, scan)


def test_a_closer_scan_keeps_its_retina_and_makes_it_taller():
    scan = np.zeros((320, 384, 1), np.uint8)
    scan[30:70] = 200
    for seed in range(5):
        settings = Augmentation(**STILL, effects={"closer": 1})
        closer, moved = augment(scan, settings, np.random.default_rng(seed), scan)
        assert 40 * math.exp(0.2) < (closer[:, 190] > 100).sum() < 40 * math.exp(0.75)
        assert np.array_equal(closer, moved)


def test_glare_brightens_the_field_and_leaves_its_surround_black():
    picture = np.asarray(fundus(1))
    settings = Augmentation(**STILL, effects={"glare": 1})
    for seed in range(5):
        glared, _ = augment(picture, settings, np.random.default_rng(seed))
        assert glared.mean() > picture.mean() + 1
        assert glared[:6, :6].max() <= picture[:6].max() + 1


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_the_tournament_finds_the_highest_values_with_ties(count):
    torch.manual_seed(count)
    values = torch.randint(12, (8 * count, 5, 200)).float()
    wanted = values.topk(count, 0).values.mean(0)
    torch.testing.assert_close(_mean_of_highest(values, count), wanted)


@torch.no_grad()
def test_the_exported_trunk_gives_the_trained_features_with_their_channels_last():
    torch.manual_seed(0)
    network = networks.Network(read_recipe("fundus")).eval()
    pixels = torch.tensor(np.asarray(fundus(side=160))[None, :96])
    features, _ = network.encode(network.normaliser(pixels))
    torch.testing.assert_close(networks.Encoder(network)(pixels)[0], features.permute(0, 2, 3, 1))
