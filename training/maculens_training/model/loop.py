"""The training loop: seeded, checkpointed, on CUDA where there is one, in one process or many."""

import copy
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.progress import Progress, TimeElapsedColumn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from maculens.bundle.runtime import usable_cores
from maculens.datasets.cases import Case
from maculens.errors import TrainingError
from maculens_training.data.batches import Batch, Batches
from maculens_training.model.checkpoints import Checkpoint
from maculens_training.model.distillation import Teachers
from maculens_training.model.inheritance import inherit
from maculens_training.model.network import Network
from maculens_training.model.objective import Objective
from maculens_training.model.processes import Place, together
from maculens_training.recipes.schema import Recipe, Schedule

SAVING_SHARE = 0.02  # of the time: on a GPU, an epoch can be shorter than writing its checkpoint


def fit(
    recipe: Recipe,
    cases: list[Case],
    checkpoint: Path,
    *,
    start_from: Network | None = None,
    teachers: Sequence[Network] = (),
) -> Network:
    """Train, or go on from the checkpoint, and return the network with averaged weights."""
    schedule = recipe.schedule
    torch.manual_seed(schedule.seed)
    fresh = not (start_from or checkpoint.exists())
    network = Network(recipe, pretrained=recipe.network.pretrained and fresh)
    if start_from:
        inherit(network, start_from)
    objective = Objective(network, Teachers([*teachers], network, cases) if teachers else None)
    with together() as place:
        if min(schedule.batch, len(cases)) < place.ranks * max(len(teachers), 1):
            raise TrainingError("A batch needs an image for each process and teacher.")
        objective.to(place.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        average = copy.deepcopy(network)
        optimiser = _optimiser(network, schedule)
        parts = {"network": network, "average": average, "optimiser": optimiser}
        saved = Checkpoint(checkpoint, recipe, len(cases), parts)
        if schedule.compile:
            for each in (network, *teachers):
                each.trunk.compile(dynamic=False)
        loss_of: nn.Module = objective
        if place.ranks > 1:
            loss_of = DistributedDataParallel(objective, find_unused_parameters=True)
        batches = Batches(cases, recipe, place.rank, place.ranks)
        _run(loss_of, network, average, optimiser, batches, saved, place)
    return average.cpu().eval()


def _run(
    loss_of: nn.Module,
    network: Network,
    average: Network,
    optimiser: torch.optim.Optimizer,
    batches: Batches,
    saved: Checkpoint,
    place: Place,
) -> None:
    schedule, steps, start = network.recipe.schedule, len(batches), saved.resume()
    on_gpu = place.device.type == "cuda"
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(start, steps),
        num_workers=min(usable_cores() // place.neighbours - 1, 6) if on_gpu else 0,
        pin_memory=on_gpu,
    )
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, disable=place.rank > 0) as progress:
        task = progress.add_task(f"Training on {place.device}", total=steps, completed=start)
        total, next_save = torch.zeros((), device=place.device), 0.0
        for step, batch in enumerate(loader, start):
            torch.manual_seed((schedule.seed * steps + step) * place.ranks + place.rank)
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * _rate_share((step + 0.5) / steps, schedule)
            loss = loss_of(Batch(*(t.to(place.device, non_blocking=True) for t in batch)), step)
            loss.backward()
            if schedule.clip:
                nn.utils.clip_grad_norm_(network.parameters(), schedule.clip)
            optimiser.step()
            optimiser.zero_grad()
            _blend(average, network, min(schedule.averaging, step / (step + 10)))
            total += loss.detach()
            progress.advance(task)
            epoch, within = divmod(step + 1, batches.per_epoch)
            if within == 0 and place.rank == 0:
                mean = float(total) / batches.per_epoch
                total.zero_()
                if not math.isfinite(mean):
                    raise TrainingError("The loss is not a number. Lower the schedule's rates.")
                progress.log(f"Epoch {epoch}/{schedule.epochs}: loss {mean:.3f}")
                if (now := time.monotonic()) >= next_save or step + 1 == steps:
                    saved.save(step + 1)
                    next_save = now + (time.monotonic() - now) / SAVING_SHARE


def _optimiser(network: Network, schedule: Schedule) -> torch.optim.Optimizer:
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


def _rate_share(done: float, schedule: Schedule) -> float:
    if schedule.constant_rate:
        return 1
    return min(done / 0.08, 1) * (1 + math.cos(math.pi * done)) / 2


@torch.no_grad()
def _blend(average: Network, network: Network, keep: float) -> None:
    old, new = (
        [tensor for tensor in (*each.parameters(), *each.buffers()) if tensor.is_floating_point()]
        for each in (average, network)
    )
    torch._foreach_lerp_(old, new, 1 - keep)
