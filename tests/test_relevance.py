from pathlib import Path

import pytest
import torch
from torch import nn
from zennit.composites import SpecialFirstLayerMapComposite
from zennit.rules import Norm, Pass, ZBox, ZPlus

from maculens_training.export.relevance import Decomposition, Relevance, _convolution, trace
from maculens_training.model.inheritance import read_network
from maculens_training.recipes.schema import Maps

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # torch.export's own internals


def test_a_relu_network_agrees_with_zennit_and_conserves_relevance():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 12, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(12, 6, 3, stride=2), nn.ReLU()),
    ).eval()
    image = torch.rand(1, 3, 24, 24) * 2 - 1
    with torch.no_grad():
        ours = Decomposition(trace(network, image), image, (-1, 1))
        relevance = ours.to_input(ours.output)
    rules = SpecialFirstLayerMapComposite(
        [(nn.Conv2d, ZPlus(1e-9, "bias")), (nn.ReLU, Pass()), (nn.AvgPool2d, Norm(1e-9))],
        [(nn.Conv2d, ZBox(-1, 1, 1e-9, "bias"))],
    )
    with rules.context(network):
        output = network(image.requires_grad_())
        (theirs,) = torch.autograd.grad(output, image, output)
    torch.testing.assert_close(relevance, theirs, rtol=1e-3, atol=1e-7)
    assert float(relevance.sum()) == pytest.approx(float(ours.output.sum()), rel=1e-4)


@pytest.mark.parametrize(("level", "shape"), [(None, (64, 96)), (1, (16, 24))])
@pytest.mark.parametrize(("name", "channels"), [("fundus", 3), ("oct", 1)])
@torch.no_grad()
def test_the_shipped_networks_conserve_relevance(name, channels, level, shape):
    torch.manual_seed(0)
    network, pixels = read_network(Path(name)), torch.randint(256, (1, 64, 96, channels)).byte()
    network.recipe = network.recipe.model_copy(update={"maps": Maps(explained_level=level)})
    target = torch.eye(len(network.recipe.vocabulary.classes))[:1]

    def explained():
        start = pixels if level is None else network.encode(network.normaliser(pixels))[1][level]
        return Relevance(network, pixels)(start, target)

    heat = explained()
    assert (heat.shape, heat.min() >= 0, 0.5 < heat.sum() <= 1.001) == (shape, True, True)
    # What is missing stayed in units that only a bias had switched on. Now there are none.
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight[:] = (layer.weight.abs() + 1e-3).softmax(0) / layer.weight[0].numel()
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.bias += 1
    assert float(explained().sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (5, 2), (2, 0)])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("stride", [1, 2])
def test_relevance_goes_back_through_a_convolutions_transpose(
    stride, groups, kernel, padding, size
):
    torch.manual_seed(0)
    x, w = torch.rand(1, 4, *size, requires_grad=True), torch.rand(8, 4 // groups, kernel, kernel)
    forward, back = _convolution(x, [stride] * 2, [padding] * 2, [1, 1], groups)
    y = torch.rand_like(output := forward(x, w))
    torch.testing.assert_close(back(y, w), torch.autograd.grad(output, x, y)[0])
