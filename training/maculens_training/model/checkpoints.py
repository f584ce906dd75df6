"""A run's checkpoint: saving it, resuming from it, and reading its network."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from maculens.errors import TrainingError
from maculens_training.model.network import Network
from maculens_training.recipes.schema import LEARNING, Recipe


class Checkpoint:
    def __init__(self, path: Path, recipe: Recipe, images: int, parts: dict[str, Any]) -> None:
        self._path, self._recipe, self._parts = path, recipe, parts
        self._identity = {
            "recipe": recipe.model_dump(mode="json", include=LEARNING),
            "findings": list(recipe.vocabulary.findings),
            "images": images,
        }

    def resume(self) -> int:
        """Restore the parts, and return the step to go on from."""
        if not self._path.exists():
            return 0
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        if state["identity"] != self._identity:
            raise TrainingError(
                f"{self._path} comes from another recipe or table. "
                "Delete it, or choose another --out."
            )
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        return int(state["step"])

    def save(self, step: int) -> None:
        state = {name: part.state_dict() for name, part in self._parts.items()}
        about = {"step": step, "identity": self._identity, "recipe": self._recipe.model_dump_json()}
        partial = self._path.with_suffix(".partial")
        torch.save(state | about, partial)
        partial.replace(self._path)


def read_checkpoint(path: Path) -> Network:
    """The averaged network of an earlier run."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        network = Network(Recipe.model_validate_json(state["recipe"]))
    except (OSError, KeyError, RuntimeError, UnpicklingError) as error:
        raise TrainingError(f"{path} is not the checkpoint of a run: {error}") from None
    network.load_state_dict(state["average"])
    return network.eval()
