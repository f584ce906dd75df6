"""Starting from an earlier run or from a bundle."""

from pathlib import Path

import onnx
import torch
from pydantic import ValidationError

from maculens.bundle.folders import find_bundle
from maculens.bundle.model import read_manifest
from maculens.errors import TrainingError
from maculens_training.model.checkpoints import read_checkpoint
from maculens_training.model.heads import DenseHead, MapHead
from maculens_training.model.network import Network
from maculens_training.recipes.schema import LEARNING, Recipe

_FROM_BUNDLE = {"name", "version", "modality", "vocabulary", "sources", "maps", *LEARNING}


def read_network(source: Path) -> Network:
    """The network of a checkpoint file, or of a bundle."""
    if source.is_file():
        return read_checkpoint(source)
    folder = find_bundle(source)
    manifest = read_manifest(folder)
    stored = {
        name.removeprefix("network.").removesuffix(".half"): onnx.numpy_helper.to_array(tensor)
        for graph in ("trunk.onnx", "head.onnx")
        for tensor in onnx.load(folder / graph, load_external_data=False).graph.initializer
        for name in [tensor.name]
    }
    fields: dict[str, object] = dict(manifest) | {"maps": {}} | manifest.training
    fields = {name: value for name, value in fields.items() if name in _FROM_BUNDLE}
    try:
        network = Network(Recipe.model_validate(fields))
        # A Max diagnosis has no weights of its own, and nothing reads a batch norm's count.
        unused = (
            "num_batches_tracked",
            *["diagnosis_weight", "diagnosis_bias"] * (network.recipe.network.diagnosis == "max"),
        )
        names = [name for name in network.state_dict() if not name.endswith(unused)]
        network.load_state_dict({n: torch.tensor(stored[n]) for n in names}, strict=False)
    except (KeyError, ValidationError):
        raise TrainingError(
            f"The graphs in {folder} do not name their weights. Start from that run's checkpoint."
        ) from None
    return network.eval()


@torch.no_grad()
def inherit(network: Network, earlier: Network) -> None:
    """Take the trunk, and from the head whatever belongs to a finding that both have."""
    head, old = network.head, earlier.head
    try:
        network.trunk.load_state_dict(earlier.trunk.state_dict())
        if isinstance(head, DenseHead) and isinstance(old, DenseHead):
            head.layers.load_state_dict(old.layers.state_dict())
    except RuntimeError:
        raise TrainingError(
            "The network to start from has another trunk, stages or width."
        ) from None
    ours, theirs = network.recipe.vocabulary, earlier.recipe.vocabulary
    if isinstance(head, DenseHead) and isinstance(old, DenseHead):
        to, of = _shared(list(ours.findings), list(theirs.findings))
        head.output.weight[to], head.output.bias[to] = old.output.weight[of], old.output.bias[of]
    elif isinstance(head, MapHead) and isinstance(old, MapHead):
        to, of = _shared(head.mapped, old.mapped)
        head.maps.weight[to], head.maps.bias[to] = old.maps.weight[of], old.maps.bias[of]
        rows, old_rows = _shared(list(ours.classes), list(theirs.classes))
        head.diagnosis_bias[rows] = old.diagnosis_bias[old_rows]
        head.diagnosis_weight[rows[:, None], to] = old.diagnosis_weight[old_rows[:, None], of]
        if head.context and old.context and head.design.context == old.design.context:
            head.context[0].load_state_dict(old.context[0].state_dict())
            to, of = _shared(list(ours.findings), list(theirs.findings))
            head.get_parameter("context.2.weight")[to] = old.get_parameter("context.2.weight")[of]


def can_mix(recipe: Recipe, earlier: Recipe) -> bool:
    """Whether each of the recipe's weights has one to start from."""
    known = set(recipe.vocabulary.findings) <= set(earlier.vocabulary.findings)
    return known and recipe.network == earlier.network


def mix(network: Network, earlier: Network, share: float) -> None:
    """Move each weight that share of the way back to the one that it was trained from."""
    inherit(start := Network(network.recipe), earlier)
    first = start.state_dict()
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(first[name], share)


def _shared(names: list[str], old: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the names that both lists have stand in each."""
    both = [name for name in names if name in old]
    here, there = (torch.tensor([side.index(n) for n in both]).long() for side in (names, old))
    return here, there
