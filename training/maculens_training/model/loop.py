"""The training loop: seeded, checkpointed, on CUDA where there is one, in one process or many."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import Progress, TimeElapsedColumn
from timm.scheduler.cosine_lr import CosineLRScheduler
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from maculens import allocator
from maculens.bundle.runtime import usable_cores
from maculens.datasets.artefacts import NO_DEADLINE, SAVE_EVERY, Deadline
from maculens.datasets.cases import Case
from maculens.errors import OutOfTime, TrainingError
from maculens_training.data.batches import Batch, Batches
from maculens_training.model import checkpoints
from maculens_training.model.folding import fold_statistics
from maculens_training.model.inheritance import inherit
from maculens_training.model.monitoring import validation_lines
from maculens_training.model.network import Network
from maculens_training.model.objective import objective_for
from maculens_training.model.processes import Process, process_group
from maculens_training.recipes.schema import Recipe, Schedule

WARM_UP = 0.05  # of the steps
Objectives = Callable[[Network, Sequence[Network], Batches], nn.Module]
"""Makes the loss of a network and its teachers: a module that takes a batch and a step."""


class Fitted(NamedTuple):
    network: Network
    """With its averaged weights."""
    checkpoint: Path


def fit(
    recipe: Recipe,
    cases: list[Case],
    folder: Path,
    *,
    start_from: Network | None = None,
    teachers: Sequence[Network] = (),
    validation: Sequence[Case] = (),
    deadline: Deadline = NO_DEADLINE,
    objective: Objectives = objective_for,
) -> Fitted:
    """Train, or go on from where the same run stopped, or just read its finished checkpoint."""
    path = folder / f"fit-{checkpoints.run_name(recipe, cases, [start_from, *teachers])}.pt"
    with process_group() as process:
        if process.agrees(not path.exists()):
            unfinished = path.with_suffix(".unfinished")
            run = _Run(recipe, cases, unfinished, process, start_from, teachers, objective)
            run.train([*validation], deadline)
            if process.rank > 0:
                return Fitted(run.average.module.cpu().eval(), path)
            checkpoints.save(path, {"average": run.average.module}, recipe, len(run.batches))
            run.path.unlink(missing_ok=True)
    return Fitted(checkpoints.read_checkpoint(path, recipe), path)


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        cases: list[Case],
        path: Path,
        process: Process,
        start_from: Network | None,
        teachers: Sequence[Network],
        objective: Objectives,
    ) -> None:
        self.recipe, self.path, self.process = recipe, path, process
        schedule = recipe.schedule
        if min(schedule.batch, len(cases)) < process.world * max(len(teachers), 1):
            raise TrainingError("A batch needs an image for each process and teacher.")
        allocator.keep_everything()
        torch.manual_seed(schedule.seed)
        fresh = not (start_from or path.exists())
        self.network = network = Network(recipe, pretrained=recipe.network.pretrained and fresh)
        if start_from:
            inherit(network, start_from)
        self.batches = Batches(cases, recipe, process.rank, process.world)
        self.loss_of = objective(network, teachers, self.batches)
        self.loss_of.to(process.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = optimiser_for(network, schedule)
        self.average = ModelEmaV3(network, schedule.averaging, use_warmup=True, warmup_power=0.75)
        steps = len(self.batches)
        self.rates = None
        if not schedule.constant_rate:
            warm = int(WARM_UP * steps)
            self.rates = CosineLRScheduler(self.optimiser, steps, warmup_t=warm, t_in_epochs=False)
        self.parts = {
            "network": network,
            "average": self.average.module,
            "optimiser": self.optimiser,
        }
        if schedule.frozen_statistics:
            fold_statistics(network)
        if schedule.compile:
            for each in (network, *teachers):
                each.trunk.compile(dynamic=False)
        if process.world > 1:
            self.loss_of = DistributedDataParallel(self.loss_of, find_unused_parameters=True)

    def train(self, validation: list[Case], deadline: Deadline) -> None:
        process, batches, steps = self.process, self.batches, len(self.batches)
        start, on_gpu = checkpoints.resume(self.path, self.parts), process.device.type == "cuda"
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=range(start, steps),
            num_workers=usable_cores() // process.neighbours - 1 if on_gpu else 0,
            pin_memory=on_gpu,
        )
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        with Progress(*columns, disable=process.rank > 0) as progress:
            task = progress.add_task(f"Training on {process.device}", total=steps, completed=start)
            losses, due = [], time.monotonic() + SAVE_EVERY
            for done, batch in enumerate(loader, start + 1):
                losses.append(self._step(batch, done - 1))
                progress.advance(task)
                epoch, within = divmod(done, batches.per_epoch)
                stop = process.agrees(deadline.passed)
                if process.rank == 0 and (stop or not within or time.monotonic() > due):
                    if not math.isfinite(mean := float(torch.stack(losses).mean())):
                        raise TrainingError("The loss is not a number. Lower the schedule's rates.")
                    if stop or time.monotonic() > due:
                        checkpoints.save(self.path, self.parts, self.recipe, done)
                        due = time.monotonic() + SAVE_EVERY
                    if not within:
                        heading = f"Epoch {epoch}/{self.recipe.schedule.epochs}: loss {mean:.3f}"
                        lines = [heading, *validation_lines(self.average.module, validation)]
                        progress.console.out("\n".join(lines), highlight=False)
                        losses = []
                if stop:
                    raise OutOfTime

    def _step(self, batch: Batch, step: int) -> Tensor:
        schedule, process = self.recipe.schedule, self.process
        torch.manual_seed((schedule.seed * len(self.batches) + step) * process.world + process.rank)
        if self.rates:
            self.rates.step_update(step)
        on_device = Batch(*(part.to(process.device, non_blocking=True) for part in batch))
        loss: Tensor = self.loss_of(on_device, step)
        loss.backward()
        if schedule.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), schedule.clip, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.average.update(self.network, step)
        return loss.detach()


def optimiser_for(network: Network, schedule: Schedule) -> torch.optim.Optimizer:
    """It also freezes what the schedule says is to be kept."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if schedule.frozen and schedule.frozen.search(name):
            parameter.requires_grad = False
            continue
        rate = schedule.trunk_rate if ".backbone." in name else schedule.head_rate
        decay = schedule.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    network.keep_statistics(schedule.frozen_statistics)
    return torch.optim.AdamW(
        [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()],
        foreach=True,
    )
