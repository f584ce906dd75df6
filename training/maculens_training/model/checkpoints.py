"""A run's checkpoint: saving it, resuming from it, and reading its network."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from maculens.datasets.artefacts import drafting, fingerprint
from maculens.datasets.cases import Case
from maculens.errors import TrainingError
from maculens_training.model.network import Network
from maculens_training.recipes.schema import LEARNING, Recipe


def run_name(recipe: Recipe, cases: list[Case], networks: Sequence[Network | None]) -> str:
    """A hash of all that shapes the weights. `networks` are the start and the teachers."""
    return fingerprint(
        recipe.model_dump(mode="json", include=LEARNING, exclude_defaults=True),
        {name: getattr(label, "signs", ()) for name, label in recipe.vocabulary.findings.items()},
        recipe.vocabulary.exclusive,
        [
            (
                (case.content, case.patient, case.source, case.labels.tolist()),
                {lesion: case.mask_content(lesion) for lesion in case.masks},
            )
            for case in cases
        ],
        [network and weights_hash(network) for network in networks],
    )


def weights_hash(network: Network) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def resume(path: Path, parts: dict[str, Any]) -> int:
    """Restore the parts, and return the step to go on from."""
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return int(state["step"])


def save(path: Path, parts: dict[str, Any], recipe: Recipe, step: int) -> None:
    state = {name: part.state_dict() for name, part in parts.items()}
    with drafting(path) as draft, draft.open("wb") as file:
        torch.save(state | {"step": step, "recipe": recipe.model_dump_json()}, file)


def read_checkpoint(path: Path, recipe: Recipe | None = None) -> Network:
    """The averaged network of a run, under its own recipe unless another is given."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        network = Network(recipe or Recipe.model_validate_json(state["recipe"]))
    except (OSError, KeyError, RuntimeError, UnpicklingError) as error:
        raise TrainingError(f"{path} is not the checkpoint of a run: {error}") from None
    network.load_state_dict(state["average"])
    return network.eval()
