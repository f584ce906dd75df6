"""The trainer's rate against its bare network's, its memory, and the time that resuming takes.

Usage: python benchmarks/training.py RECIPE LABEL_TABLE CACHE
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from maculens import allocator
from maculens.datasets.artefacts import Deadline
from maculens.datasets.cases import Case, in_split
from maculens.errors import OutOfTime
from maculens_training.data.index import Tables, index_tables
from maculens_training.model.loop import fit, optimiser_for
from maculens_training.model.network import Network
from maculens_training.recipes.schema import Recipe, read_recipe

SECONDS, WARM = 60, 3  # WARM steps are not timed


class Stopwatch(Deadline):
    """The loop asks its deadline after each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    @property
    def passed(self) -> bool:
        self.times.append(time.perf_counter())
        return len(self.times) > WARM and self.times[-1] - self.times[WARM] > SECONDS

    def steps_a_second(self) -> float:
        return (len(self.times) - 1 - WARM) / (self.times[-1] - self.times[WARM])


def bare_rate(recipe: Recipe) -> float:
    """Forward and backward on fixed tensors of the sizes that a step has."""
    allocator.keep_everything()
    network, steps, watch = Network(recipe), recipe.preprocessing, Stopwatch()
    optimiser_for(network.to(memory_format=torch.channels_last), recipe.schedule)
    image = torch.randn(recipe.schedule.batch, len(steps.mode), steps.height, steps.width)
    while not watch.passed:
        inputs = [image]
        if crops := recipe.crops:
            side = crops.size_at(len(watch.times))
            inputs.append(torch.randn(crops.count, len(steps.mode), side, side))
        sum(network(each)[0].sum() for each in inputs).backward()
    return watch.steps_a_second()


def trained(recipe: Recipe, cases: list[Case]) -> Stopwatch:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            fit(recipe, cases, Path(scratch), deadline=(watch := Stopwatch()))
        except OutOfTime:
            return watch
    raise RuntimeError("The run ended before it was timed")


def main(name: str, labels: str, cache: str, count: str = "") -> None:
    recipe = read_recipe(name, ["network.pretrained=false"])
    with tempfile.TemporaryDirectory() as scratch:
        tables = Tables(Path(labels), cache=Path(cache))
        recipe, cases, *_ = index_tables(recipe, tables, Path(scratch), Deadline(), narrow=True)
    if count:  # in a process of its own, which is measured from outside
        trained(recipe, cases[:: math.ceil(len(cases) / int(count))])
        return
    # First, since a child's peak is never less than what its parent had.
    for size in (1000, len(cases)):
        _, _, usage = os.wait4(subprocess.Popen([sys.executable, *sys.argv, str(size)]).pid, 0)
        print(f"Most memory with {size} images: {usage.ru_maxrss / 1000:.0f} MB")
    batch, bare = recipe.schedule.batch, bare_rate(recipe)
    watch = trained(recipe, in_split(cases, "train"))
    rate = watch.steps_a_second()
    print(f"Images a second: {batch * rate:.1f}, of {batch * bare:.1f} bare: {rate / bare:.0%}")
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "maculens", "train", name, f"--labels={labels}"]
        command += [f"--cache={cache}", f"--out={out}"]
        while not [*Path(out).glob("stages/*.unfinished")]:
            subprocess.run([*command, "--minutes=1"], check=True, capture_output=True)
        start = time.perf_counter()
        subprocess.run([*command, "--minutes=0"], check=True, capture_output=True)
        print(f"Resuming, one step and saving: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
