"""A trained network to ONNX graphs, checked against torch."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rich
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.errors import TrainingError
from maculens.imaging.preparation import Pixels
from maculens.inference.bundle import Bundle
from maculens.inference.manifest import Dropout, Graph, Manifest, Sampling, Thresholds
from maculens.inference.sampling import dropout_masks, sigmoid
from maculens_training.gate.fitting import Gate, unfitted_checks
from maculens_training.graphs import to_onnx
from maculens_training.network import Encoder, Head, Network
from maculens_training.recipe import LEARNING, Maps, Recipe
from maculens_training.relevance import Relevance, UnknownLayer

TOLERANCE = 1e-3


class _SampledHead(nn.Module):
    """What `head.onnx` holds: one image's features and many masks, to logits and mean maps."""

    def __init__(self, head: Head, maps: Maps) -> None:
        super().__init__()
        self.head, self.halo, self.temperature = head, maps.halo, maps.temperature

    def forward(self, features: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits, cells = self.head(
            features, torch.ones(features.shape[:2]) if mask is None else mask
        )
        maps = cells.mean(0).reshape(-1, *features.shape[2:]) / self.temperature
        if self.halo:
            sharp = blurred = maps.sigmoid()[None]
            for _ in range(2):
                blurred = F.avg_pool2d(blurred, 3, 1, 1, count_include_pad=False)
            maps = torch.lerp(sharp, blurred, self.halo)[0].logit(1e-6)
        return logits, maps


def export_graphs(network: Network, gate: Gate | None, recipe: Recipe, folder: Path) -> Manifest:
    """Write the graphs, and return their manifest with neutral thresholds."""
    network.eval()
    steps, design = recipe.preprocessing, recipe.network
    pixels = torch.zeros(2, steps.height, steps.width, len(steps.mode), dtype=torch.uint8)
    encoder = Encoder(network)
    with torch.no_grad():
        features, summary = encoder(pixels[:1])
    head_inputs = {"features": features}
    sampling = Sampling(passes=1)
    if design.dropout:
        head_inputs["mask"] = torch.ones(2, design.width)
        layer = Dropout(input="mask", shape=(design.width,), rate=design.dropout)
        sampling = Sampling(passes=recipe.passes, seed=recipe.schedule.seed, dropout=(layer,))
    graphs: dict[Graph, bytes] = {
        "trunk.onnx": to_onnx(encoder, {"pixels": pixels}, ["features", "summary"]),
        "head.onnx": to_onnx(
            _SampledHead(network.head, recipe.maps), head_inputs, ["logits", "maps"]
        ),
    }
    if gate:
        graphs["gate.onnx"] = to_onnx(gate, {"summary": summary}, ["scores"])
    if relevance := _relevance_graph(network, pixels[:1], len(recipe.vocabulary.classes)):
        graphs["relevance.onnx"] = relevance
    for name, graph in graphs.items():
        (folder / name).write_bytes(graph)
    return Manifest(
        format=1,
        name=recipe.name,
        version=recipe.version,
        modality=recipe.modality,
        preprocessing=steps,
        vocabulary=recipe.vocabulary.model_copy(
            update={"classes": _learned_signs(network, recipe)}
        ),
        sampling=sampling,
        maps=tuple(network.head.mapped),
        thresholds={name: Thresholds() for name in recipe.vocabulary.findings},
        gate=unfitted_checks(recipe) if gate else (),
        checksums={name: hashlib.sha256(graph).hexdigest() for name, graph in graphs.items()},
        sources=recipe.sources,
        training=recipe.model_dump(mode="json", include=LEARNING - {"preprocessing"} | {"maps"}),
    )


def _relevance_graph(network: Network, pixels: Tensor, classes: int) -> bytes | None:
    inputs = {"pixels": pixels, "target": torch.eye(classes)[:1]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        relevance = Relevance(network, pixels)
        try:
            relevance(**inputs)
        except UnknownLayer as layer:
            rich.print(f"The bundle will not explain its answers: no relevance rule for {layer}.")
            return None
    return to_onnx(relevance, inputs, ["relevance"])


def _learned_signs(network: Network, recipe: Recipe) -> dict[str, Any]:
    """Keep those of each class's signs that the FC layer has learned to count in its favour."""
    head = network.head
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
    network: Network, gate: Gate | None, bundle: Bundle, images: list[Pixels]
) -> float:
    """The largest difference between torch and the served graphs, on the scale of a probability."""
    sampling = bundle.manifest.sampling
    masks = map(torch.from_numpy, dropout_masks(sampling, 0, sampling.passes).values())
    mask = next(masks, None)
    differences = []
    for pixels in images:
        features, summary = Encoder(network)(torch.tensor(pixels[None]))
        logits, maps = _SampledHead(network.head, Maps(**bundle.manifest.training["maps"]))(
            features, mask
        )
        encoded = bundle.encode(pixels)
        served = bundle.sample(encoded)
        pairs = [(logits, sigmoid(served.logits)), (maps, np.array([*served.maps.values()]))]
        if gate:
            pairs.append((gate(summary), sigmoid(bundle.gate_scores(encoded))))
        differences += [np.abs(ours.sigmoid().numpy() - theirs).max() for ours, theirs in pairs]
    worst = float(np.max(differences))
    if not worst <= TOLERANCE:
        raise TrainingError(
            f"ONNX and torch disagree by {worst:.4f}; at most {TOLERANCE} is allowed."
        )
    return worst
