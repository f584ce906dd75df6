"""Faster training when batch normalisation keeps its statistics.

It is then a fixed scale and shift. Applied to a convolution's weights, and not to its output, it
saves a quarter of a step on a CPU. The parameters, and their gradients, stay the same.
"""

from itertools import pairwise
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from timm.models._efficientnet_blocks import (
    ConvBnAct,
    DepthwiseSeparableConv,
    InvertedResidual,
    SqueezeExcite,
)
from torch import Tensor, nn
from torch.nn import functional as F

# In these, a normalisation alone reads the convolution that is listed before it.
_BLOCKS = (ConvBnAct, DepthwiseSeparableConv, InvertedResidual)


def fold_statistics(network: nn.Module) -> None:
    for block in network.modules():
        if isinstance(block, _BLOCKS):
            for layer, norm in pairwise(block.children()):
                if type(layer) is nn.Conv2d and isinstance(norm, BatchNormAct2d):
                    _fold(layer, norm)
        elif isinstance(block, SqueezeExcite):
            _squeeze_by_sum(block)


def _fold(layer: nn.Conv2d, norm: BatchNormAct2d) -> None:
    strided_depthwise = layer.groups > 1 and layer.stride != (1, 1)

    def both(image: Tensor) -> Tensor:
        scale = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
        offset = (0 if layer.bias is None else layer.bias) - norm.get_buffer("running_mean")
        weight, bias = layer.weight * scale[:, None, None, None], norm.bias + offset * scale
        shape: tuple[Any, ...] = (layer.stride, layer.padding, layer.dilation, layer.groups)
        if image.is_cuda or not image.requires_grad or not strided_depthwise:
            return F.conv2d(image, weight, bias, *shape)
        # A CPU's gradient of a strided depthwise convolution is ten times as slow in bfloat16.
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(image.to(weight.dtype), weight, bias, *shape).to(image.dtype)

    layer.forward = both  # type: ignore[method-assign, assignment]
    norm.forward = lambda image: norm.act(norm.drop(image))  # type: ignore[method-assign]


def _squeeze_by_sum(block: SqueezeExcite) -> None:
    """A mean's gradient is written out channel by channel, and slows each layer that reads it."""

    def excite(image: Tensor) -> Tensor:
        mean = image.sum((2, 3), keepdim=True) / image[0, 0].numel()
        scaled: Tensor = image * block.gate(block.conv_expand(block.act1(block.conv_reduce(mean))))
        return scaled

    block.forward = excite  # type: ignore[method-assign]
