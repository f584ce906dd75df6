"""The channels inside a trunk's inverted residual blocks, which nothing outside a block reads."""

import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import Tensor, nn

from maculens.errors import TrainingError


def blocks_of(trunk: nn.Module, expected: int) -> list[InvertedResidual]:
    blocks = [block for block in trunk.modules() if isinstance(block, InvertedResidual)]
    if len(blocks) != expected:
        raise TrainingError(
            f"The trunk has {len(blocks)} inverted residual blocks, and the recipe gives widths "
            f"for {expected}. Give one for each."
        )
    return blocks


@torch.no_grad()
def narrow(block: InvertedResidual, kept: Tensor) -> None:
    """Leave the block only those of its channels."""
    writers, readers = [block.conv_pw, block.bn1, block.conv_dw, block.bn2], [block.conv_pwl]
    if isinstance(block.se, SqueezeExcite):
        writers.append(block.se.conv_expand)
        readers.append(block.se.conv_reduce)
    for layer in writers:
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.ndim:
                tensor.data = tensor[kept]
    for layer in readers:
        layer.weight.data = layer.weight[:, kept]
    block.conv_dw.groups = len(kept)
