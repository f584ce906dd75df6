"""Numbers that all of a service's worker processes share, for its limits and its metrics.

Each process writes only its own row, so none can block another, and a total is a column's sum.
A row outlives its process: its counters stay, and its gauges are cleared by the next to start.
"""

import multiprocessing
import os
import random
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

GAUGES = ("requests", "work", "bytes", "largest", "decoding")


def shape_of(counters: Sequence[Hashable], workers: int) -> tuple[int, int]:
    return 2 * workers, 1 + len(GAUGES) + len(counters)


class Ledger:
    def __init__(self, counters: Sequence[Hashable], memory: Any = None, workers: int = 1) -> None:
        """Without shared `memory`, it is this process's alone."""
        self._columns = {name: n for n, name in enumerate(("pid", *GAUGES, *counters))}
        shape = shape_of(counters, workers)
        self._table = np.zeros(shape) if memory is None else np.ndarray(shape, buffer=memory)
        self._lock = threading.Lock()
        free = np.flatnonzero(
            [not (pid and psutil.pid_exists(int(pid))) for pid in self._table[:, 0]]
        )
        # Processes are numbered as they are started, so those that start together choose apart.
        number = int("0" + "".join(filter(str.isdecimal, multiprocessing.current_process().name)))
        self._own = self._table[min(free, key=lambda row: (row - number) % len(self._table))]
        for row in free:
            if self._table[row, 0] and not psutil.pid_exists(int(self._table[row, 0])):
                self._table[row, : 1 + len(GAUGES)] = 0
        self._own[0] = os.getpid()

    def add(self, name: Hashable, amount: float = 1) -> None:
        with self._lock:
            self._own[self._columns[name]] += amount

    def set(self, name: Hashable, value: float) -> None:
        self._own[self._columns[name]] = value

    def own(self, name: Hashable) -> float:
        return float(self._own[self._columns[name]])

    def each(self, name: Hashable) -> list[float]:
        """For the processes that are running."""
        pids, values = (self._table[:, column].tolist() for column in (0, self._columns[name]))
        return [value for pid, value in zip(pids, values, strict=True) if pid]

    def total(self, name: Hashable) -> float:
        return float(sum(self._table[:, self._columns[name]].tolist()))

    @contextmanager
    def holding(self, name: str, amount: float) -> Iterator[None]:
        self.add(name, amount)
        try:
            yield
        finally:
            self.add(name, -amount)


class SharedBudget:
    """`parallel.Budget`, across processes."""

    def __init__(self, ledger: Ledger, total: int) -> None:
        self._ledger, self._total = ledger, total

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total) if amount >= self._total // 16 else 0
        while True:
            with self._ledger.holding("decoding", amount):
                if not amount or self._ledger.total("decoding") <= self._total:
                    yield
                    return
            time.sleep(random.uniform(0.01, 0.05))
