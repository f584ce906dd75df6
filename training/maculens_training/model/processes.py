"""This process's place among those that `torchrun` started, or alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import distributed


class Place(NamedTuple):
    rank: int
    ranks: int
    neighbours: int
    """The processes on this machine."""
    device: torch.device


def own_place() -> Place:
    rank, ranks, local, neighbours = (
        int(os.environ.get(name, default))
        for name, default in dict(RANK=0, WORLD_SIZE=1, LOCAL_RANK=0, LOCAL_WORLD_SIZE=1).items()  # noqa: C408
    )
    device = torch.device("cuda", local) if torch.cuda.is_available() else torch.device("cpu")
    return Place(rank, ranks, neighbours, device)


@contextmanager
def together() -> Iterator[Place]:
    place = own_place()
    if place.device.type == "cuda":
        torch.cuda.set_device(place.device)
    if place.ranks == 1 or distributed.is_initialized():
        yield place
        return
    distributed.init_process_group("nccl" if place.device.type == "cuda" else "gloo")
    try:
        yield place
    finally:
        distributed.destroy_process_group()
