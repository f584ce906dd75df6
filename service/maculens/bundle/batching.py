"""Concurrent calls of a graph, run together."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
Run = Callable[[Tensors], Tensors]
Call = tuple[Tensors, Future[Tensors]]


class Batcher:
    """A batch is whoever came while the last one ran, so a lone caller waits for nothing.

    `runs` has a function for each batch size, since a GPU plans anew when a shape changes.
    """

    def __init__(self, runs: Mapping[int, Run]) -> None:
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls, runs), daemon=True).start()
        finalize(self, self._calls.put, None)

    def run(self, tensors: Tensors) -> Tensors:
        """Each tensor has one row, and so has each of the result's."""
        answer: Future[Tensors] = Future()
        self._calls.put((tensors, answer))
        return answer.result()


def _serve(calls: SimpleQueue[Call | None], runs: Mapping[int, Run]) -> None:
    while first := calls.get():
        size = max(size for size in runs if size <= calls.qsize() + 1)
        batch = [first, *filter(None, (calls.get() for _ in range(size - 1)))]
        try:
            outputs = runs[size](
                {name: np.concatenate([own[name] for own, _ in batch]) for name in first[0]}
            )
        except Exception as error:
            for _, answer in batch:
                answer.set_exception(error)
        else:
            for row, (_, answer) in enumerate(batch):
                answer.set_result({name: rows[row : row + 1] for name, rows in outputs.items()})
