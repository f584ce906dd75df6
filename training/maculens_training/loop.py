"""The training loop: seeded, checkpointed after each epoch, on CUDA where there is one."""

import copy
import math
import os
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from rich.progress import Progress, TimeElapsedColumn
from torch import Tensor
from torch.utils.data import DataLoader

from maculens.errors import TrainingError
from maculens.evaluation.labels import Case
from maculens_training.batches import Batch, Batches
from maculens_training.loss import crop_loss, distillation_loss, image_loss
from maculens_training.network import Network
from maculens_training.recipe import LEARNING, Recipe


def fit(
    recipe: Recipe,
    cases: list[Case],
    checkpoint: Path,
    *,
    start_from: Network | None = None,
    teacher: Network | None = None,
) -> Network:
    """Train, or go on from the checkpoint, and return the network with averaged weights."""
    schedule = recipe.schedule
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(schedule.seed)
    fresh = not (start_from or checkpoint.exists())
    network = Network(recipe, pretrained=recipe.network.pretrained and fresh)
    if start_from:
        _inherit(network, start_from)
    if teacher and teacher.head.mapped != network.head.mapped:
        raise TrainingError("The teacher maps other findings than this recipe does.")
    running = [network, teacher] if teacher else [network]
    for each in running:
        each.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    average = copy.deepcopy(network)
    optimiser = _optimiser(network, recipe)
    parts: dict[str, Any] = {"network": network, "average": average, "optimiser": optimiser}
    batches = Batches(cases, recipe)
    identity = {
        "recipe": recipe.model_dump(mode="json", include=LEARNING),
        "findings": list(recipe.vocabulary.findings),
        "images": len(cases),
    }
    start = _resume(checkpoint, parts, identity) if checkpoint.exists() else 0
    if schedule.compile:
        for each in running:
            each.trunk.compile(dynamic=False)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=min((os.cpu_count() or 1) - 1, 12) if device.type == "cuda" else 0,
    )
    with Progress(*Progress.get_default_columns(), TimeElapsedColumn()) as progress:
        task = progress.add_task(f"Training on {device}", total=len(batches), completed=start)
        total = 0.0
        for step, batch in enumerate(loader, start):
            torch.manual_seed(schedule.seed * len(batches) + step)
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * _one_cycle((step + 0.5) / len(batches))
            loss = _loss(network, teacher, Batch(*(part.to(device) for part in batch)), recipe)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
            optimiser.step()
            optimiser.zero_grad()
            _blend(average, network, min(schedule.averaging, step / (step + 10)))
            total += loss.item()
            progress.advance(task)
            epoch, within = divmod(step + 1, batches.per_epoch)
            if within == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                partial = checkpoint.with_suffix(".partial")
                torch.save(
                    {
                        **state,
                        "step": step + 1,
                        "identity": identity,
                        "recipe": recipe.model_dump_json(),
                    },
                    partial,
                )
                partial.replace(checkpoint)
                progress.log(
                    f"Epoch {epoch}/{schedule.epochs}: loss {total / batches.per_epoch:.3f}"
                )
                total = 0.0
    return average.cpu().eval()


def read_network(checkpoint: Path) -> Network:
    """The averaged network of an earlier run."""
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        network = Network(Recipe.model_validate_json(state["recipe"]))
    except (OSError, KeyError, RuntimeError, UnpicklingError) as error:
        raise TrainingError(f"{checkpoint} is not the checkpoint of a run: {error}") from None
    network.load_state_dict(state["average"])
    return network.eval()


def _inherit(network: Network, earlier: Network) -> None:
    """Take the trunk, and the head too if it maps the same findings."""
    try:
        network.trunk.load_state_dict(earlier.trunk.state_dict())
        if network.head.mapped == earlier.head.mapped:
            network.head.load_state_dict(earlier.head.state_dict())
    except RuntimeError:
        raise TrainingError("The run to start from has another trunk, stages or width.") from None


def _resume(checkpoint: Path, parts: dict[str, Any], identity: dict[str, Any]) -> int:
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if state["identity"] != identity:
        raise TrainingError(
            f"{checkpoint} comes from another recipe or table. Delete it, or choose another --out."
        )
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return int(state["step"])


def _optimiser(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    schedule = recipe.schedule
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if schedule.frozen and schedule.frozen.search(name):
            parameter.requires_grad = False
            continue
        peak = schedule.trunk_rate if ".backbone." in name else schedule.head_rate
        decay = schedule.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((peak, decay), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": p, "peak": peak, "weight_decay": decay} for (peak, decay), p in groups.items()]
    )


def _one_cycle(done: float) -> float:
    return min(done / 0.08, 1) * (1 + math.cos(math.pi * done)) / 2


def _loss(network: Network, teacher: Network | None, batch: Batch, recipe: Recipe) -> Tensor:
    images = network.normaliser(batch.pixels)
    logits, cells = _forward(network, images)
    loss = image_loss(logits, cells, batch.labels, recipe)
    if teacher:
        with torch.no_grad():
            taught = _forward(teacher, teacher.normaliser(batch.pixels))
        loss = 0.5 * loss + distillation_loss((logits, cells), taught)
    if recipe.crops and len(batch.crop_corners):
        sources, size = network.normaliser(batch.crop_sources), recipe.crops.size
        crops = [sources[i, :, y : y + size, x : x + size] for i, y, x in batch.crop_corners]
        _, cells = _forward(network, torch.stack(crops))
        loss = loss + recipe.crops.weight * crop_loss(cells, batch.crop_labels)
    return loss


def _forward(network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
    # bfloat16 more than doubles the speed where the hardware has it, and crawls elsewhere.
    fast = (
        torch.cuda.is_bf16_supported() if images.is_cuda else torch.cpu._is_avx512_bf16_supported()
    )
    with torch.autocast(images.device.type, torch.bfloat16, enabled=fast):
        logits, cells = network(images.contiguous(memory_format=torch.channels_last))
    return logits, cells


@torch.no_grad()
def _blend(average: Network, network: Network, keep: float) -> None:
    for old, new in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        old.copy_(old.lerp(new, 1 - keep) if old.is_floating_point() else new)
