"""This process, among those that `torchrun` started or alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed


class Process(NamedTuple):
    rank: int
    world: int
    """How many there are."""
    neighbours: int
    """The processes on this machine."""
    device: torch.device

    def agrees(self, vote: bool) -> bool:
        """Whether any process says yes. Each must ask, so it also waits for them all."""
        if self.world == 1:
            return vote
        votes = torch.tensor(int(vote), device=self.device)
        distributed.all_reduce(votes)
        return bool(votes)

    @contextmanager
    def first_then_others(self) -> Iterator[None]:
        """For work whose results are stored: the others then only read them."""
        if self.rank > 0:
            self.agrees(True)
        try:
            yield
        finally:
            if self.rank == 0:
                self.agrees(True)


def own_process() -> Process:
    defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    rank, world, local, neighbours = (int(os.environ.get(*each)) for each in defaults.items())
    device = torch.device("cuda", local) if torch.cuda.is_available() else torch.device("cpu")
    return Process(rank, world, neighbours, device)


@contextmanager
def process_group() -> Iterator[Process]:
    process = own_process()
    if process.device.type == "cuda":
        torch.cuda.set_device(process.device)
    if process.world == 1 or distributed.is_initialized():
        yield process
        return
    # The others wait while the first fills the cache.
    backend = "nccl" if process.device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=6))
    try:
        yield process
    finally:
        distributed.destroy_process_group()
