"""Which of a block's channels to keep, and the weights with which they stand in for the rest.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on whole channels, with the curvature taken
as the product of two moments: of the channels, and of the answers' gradients.
"""

from collections.abc import Iterable, Sequence

import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import Tensor
from torch.nn import functional as F

from maculens_training.model.expansions import narrow
from maculens_training.model.network import Network

RIDGE = 1e-4  # of a channel's mean square


class Moments:
    """What a block's last convolution reads, and how much the answers hang on what it writes."""

    def __init__(self, block: InvertedResidual) -> None:
        self.block = block
        outputs, channels = block.conv_pwl.weight.shape[:2]
        self.inputs = torch.zeros(channels + 1, channels + 1, dtype=torch.float64)
        self.gradients = torch.zeros(outputs, outputs, dtype=torch.float64)
        self.pooled: list[Tensor] = []

    def add(self, read: Tensor, gradient: Tensor) -> None:
        """A lesion is a few places among thousands, so places count by their gradients too."""
        read, gradient = (each[0].flatten(1).float() for each in (read, gradient))
        read, pull = F.pad(read, (0, 0, 0, 1), value=1), gradient.square().sum(0)
        self.inputs += (read * (0.25 + pull / (pull.mean() + 1e-30))) @ read.T / len(pull)
        self.gradients += gradient @ gradient.T

    def _best(self, width: int) -> tuple[Tensor, Tensor]:
        """The channels to keep, and the weights that stand in for the rest, with a bias last."""
        weights = F.pad(self.block.conv_pwl.weight.detach().flatten(1).double(), (0, 1))
        ridge = RIDGE * self.inputs.diagonal().mean() * torch.eye(len(self.inputs))
        inverse = torch.linalg.inv(self.inputs + ridge)
        kept = torch.ones(len(inverse) - 1, dtype=torch.bool)
        for _ in range(len(kept) - width):
            costs = ((self.gradients @ weights) * weights).sum(0) / inverse.diagonal()
            gone = int(costs[:-1].masked_fill(~kept, torch.inf).argmin())
            standing_in = inverse[gone] / inverse[gone, gone]
            weights = weights - weights[:, gone].outer(standing_in)
            inverse = inverse - inverse[gone].outer(standing_in)
            kept[gone] = False
        return kept.nonzero()[:, 0], weights

    @torch.no_grad()
    def cut_to(self, width: int) -> None:
        block = self.block
        kept, weights = self._best(width)
        block.conv_pwl.weight[..., 0, 0] = weights[:, :-1]
        block.bn3.get_buffer("running_mean").sub_(weights[:, -1])
        if isinstance(block.se, SqueezeExcite):
            _refit(block.se.conv_reduce, torch.cat(self.pooled).double(), kept)
        narrow(block, kept)


def _refit(layer: torch.nn.Conv2d, inputs: Tensor, kept: Tensor) -> None:
    """Have a 1x1 convolution give from the kept channels what it gave from all of them."""
    assert layer.bias is not None
    weights, mean = layer.weight[..., 0, 0].double(), inputs.mean(0)
    lost = weights.index_fill(1, kept, 0)
    centred = inputs - mean
    moments = centred[:, kept].T @ centred
    ridge = (0.03 * moments[:, kept].diagonal().mean() + 1e-12) * torch.eye(len(kept))
    added = torch.linalg.solve(moments[:, kept] + ridge, moments @ lost.T).T
    layer.weight[:, kept, 0, 0] += added.float()
    layer.bias += (lost @ mean - added @ mean[kept]).float()


def measure(
    network: Network, blocks: Sequence[InvertedResidual], images: Iterable[Tensor]
) -> list[Moments]:
    """Each block's moments over the images, under a random mixture of the findings for each."""
    moments = [Moments(block) for block in blocks]
    passed: list[tuple[Tensor, Tensor]] = []
    hooks = [
        block.conv_pwl.register_forward_hook(lambda _, read, wrote: passed.append((read[0], wrote)))
        for block in blocks
    ] + [
        each.block.se.conv_reduce.register_forward_pre_hook(
            lambda _, read, each=each: each.pooled.append(read[0].detach().flatten(1))
        )
        for each in moments
        if isinstance(each.block.se, SqueezeExcite)
    ]
    signs = torch.Generator().manual_seed(network.recipe.schedule.seed)
    for pixels in images:
        passed.clear()
        logits = network.eval()(network.normaliser(pixels[None]))[0]
        mixed = (logits * torch.randn(logits.shape, generator=signs)).sum()
        gradients = torch.autograd.grad(
            mixed, [wrote for _, wrote in passed], materialize_grads=True
        )
        for each, (read, _), gradient in zip(moments, passed, gradients, strict=True):
            each.add(read.detach(), gradient)
    for hook in hooks:
        hook.remove()
    return moments
