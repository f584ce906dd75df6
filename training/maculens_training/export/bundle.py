"""A trained network to ONNX graphs, checked against torch."""

import hashlib
import math
import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rich
import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.bundle.manifest import Graph, Manifest, Sampling, Thresholds
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import dropout_masks, sigmoid
from maculens.errors import TrainingError
from maculens.imaging.preparation import Prepared
from maculens_training.export.onnx_graph import to_onnx
from maculens_training.export.relevance import Relevance, UnknownLayer
from maculens_training.gate.checks import unfitted_checks
from maculens_training.gate.network import Gate
from maculens_training.model.heads import DenseHead
from maculens_training.model.network import Encoder, Network
from maculens_training.recipes.schema import LEARNING

TOLERANCE = 1e-3
MASK_VALUES = 1_500_000  # in one run of the head, which keeps deep passes within the cache


class _SampledHead(nn.Module):
    """What `head.onnx` holds: one image's features and many masks, to logits and mean maps."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.head, self.settings = network.head, network.recipe.maps

    def forward(self, features: Tensor, *masks: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.head, DenseHead):
            return (self.head(features, *masks)[0],)
        features = features.permute(0, 3, 1, 2)
        logits, cells = self.head.sample(features, *masks) if masks else self.head(features)
        maps = cells.reshape(-1, *features.shape[2:]) / self.settings.temperature
        if self.settings.halo:
            sharp = blurred = maps.sigmoid()[None]
            for _ in range(2):
                blurred = F.avg_pool2d(blurred, 3, 1, 1, count_include_pad=False)
            maps = torch.lerp(sharp, blurred, self.settings.halo)[0].logit(1e-6)
        return logits, maps


def _sampling(network: Network) -> Sampling:
    recipe, dropouts = network.recipe, network.head.dropouts
    if not dropouts or recipe.passes == 1:
        return Sampling(passes=1)
    chunk = np.clip(MASK_VALUES // sum(math.prod(layer.shape) for layer in dropouts), 1, 100)
    return Sampling(passes=recipe.passes, chunk=chunk, seed=recipe.schedule.seed, dropout=dropouts)


def _blank(network: Network) -> Tensor:
    steps = network.recipe.preprocessing
    return torch.zeros(1, steps.height, steps.width, len(steps.mode), dtype=torch.uint8)


def trunk_graph(network: Network) -> bytes:
    encoder = Encoder(deepcopy(network)).eval()
    for block in encoder.modules():
        if isinstance(block, SqueezeExcite):
            block.forward = partial(_excite, block)  # type: ignore[method-assign]
    return to_onnx(encoder, {"pixels": _blank(network)}, encoder.outputs)


def _excite(block: SqueezeExcite, image: Tensor) -> Tensor:
    """For a mean, or a product that broadcasts, onnxruntime would reorder the channels twice."""
    size = image.shape[2:]
    gate = block.gate(block.conv_expand(block.act1(block.conv_reduce(F.avg_pool2d(image, size)))))
    scaled: Tensor = image * F.interpolate(gate, scale_factor=tuple(size))
    return scaled


def export_graphs(
    network: Network, gate: Gate | None, folder: Path, *, explain: bool = True
) -> Manifest:
    """Write the graphs, and return their manifest with neutral thresholds."""
    recipe, sampling = network.eval().recipe, _sampling(network)
    steps = recipe.preprocessing
    pixels = _blank(network)
    with torch.no_grad():
        features, summary, *level = Encoder(network)(pixels)
    masks = {layer.input: torch.ones(2, *layer.shape) for layer in sampling.dropout}
    outputs = ["logits", "maps"] if network.head.mapped else ["logits"]
    graphs: dict[Graph, bytes] = {
        "trunk.onnx": trunk_graph(network),
        "head.onnx": to_onnx(_SampledHead(network), {"features": features} | masks, outputs),
    }
    if gate:
        graphs["gate.onnx"] = to_onnx(
            gate, {"summary": summary, "fineness": torch.ones(1, 1)}, ["scores"]
        )
    if explain and (relevance := _relevance_graph(network, pixels, *level)):
        graphs["relevance.onnx"] = relevance
    for name, graph in graphs.items():
        (folder / name).write_bytes(graph)
    return Manifest(
        format=3,
        name=recipe.name,
        version=recipe.version,
        modality=recipe.modality,
        preprocessing=steps,
        vocabulary=recipe.vocabulary.model_copy(update={"classes": _learned_signs(network)}),
        sampling=sampling,
        maps=tuple(network.head.mapped),
        thresholds={name: Thresholds() for name in recipe.vocabulary.findings},
        gate=unfitted_checks(recipe) if gate else (),
        checksums={name: hashlib.sha256(graph).hexdigest() for name, graph in graphs.items()},
        sources=recipe.sources,
        training=recipe.model_dump(mode="json", include=LEARNING - {"preprocessing"} | {"maps"}),
    )


def _relevance_graph(network: Network, pixels: Tensor, level: Tensor | None = None) -> bytes | None:
    inputs = {"pixels": pixels} if level is None else {"level": level}
    inputs["target"] = torch.eye(len(network.recipe.vocabulary.classes))[:1]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        relevance = Relevance(network, pixels)
        try:
            relevance(*inputs.values())
        except UnknownLayer as layer:
            rich.print(f"The bundle will not explain its answers: no relevance rule for {layer}.")
            return None
    return to_onnx(relevance, inputs, ["relevance"])


def _learned_signs(network: Network) -> dict[str, Any]:
    """Keep those of each class's signs that the FC layer has learned to count in its favour."""
    head, recipe = network.head, network.recipe
    if isinstance(head, DenseHead):
        return recipe.vocabulary.classes
    weights = head.fc_weights().detach()
    if recipe.vocabulary.exclusive:  # a softmax sees only the differences between classes
        weights = weights - weights.mean(0)
    return {
        name: label.model_copy(
            update={"signs": tuple(s for s in label.signs if row[head.mapped.index(s)] > 0)}
        )
        for (name, label), row in zip(recipe.vocabulary.classes.items(), weights, strict=True)
    }


@torch.no_grad()
def check_agreement(
    network: Network, gate: Gate | None, bundle: Bundle, images: list[Prepared]
) -> float:
    """The largest difference between torch and the served graphs, on the scale of a probability."""
    sampling = bundle.manifest.sampling
    # Maps are a mean over all the passes. Without maps, a few passes show as much.
    count = sampling.passes if network.head.mapped else min(sampling.passes, sampling.chunk)
    masks = [torch.from_numpy(mask) for mask in dropout_masks(sampling, 0, count).values()]
    differences = []
    for prepared in images:
        features, summary, *_ = Encoder(network)(torch.tensor(prepared.pixels[None]))
        served = bundle.sample(bundle.encode(prepared))
        outputs = sigmoid(served.logits[:count]), np.array([*served.maps.values()])
        pairs = list(zip(_SampledHead(network)(features, *masks), outputs, strict=False))
        if gate:
            pairs.append(
                (gate(summary, torch.tensor(prepared.fineness)), sigmoid(served.gate_scores))
            )
        differences += [np.abs(ours.sigmoid().numpy() - theirs).max() for ours, theirs in pairs]
    worst = float(np.max(differences))
    if not worst <= TOLERANCE:
        raise TrainingError(
            f"ONNX and torch disagree by {worst:.4f}; at most {TOLERANCE} is allowed."
        )
    return worst
