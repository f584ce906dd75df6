"""Work on many items at once, with the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class OrderedPool:
    """Threads that callers share, so that the work in hand is bounded however many call."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool, self.ahead = ThreadPoolExecutor(threads, name), 2 * threads

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Unlike `Executor.map`, it runs only a little ahead: memory is flat, and a stop quick."""
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(copy_context().run, work, item))
                if len(pending) > self.ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


class Budget:
    """Makes large jobs wait for each other, in the order they came. One alone always fits."""

    def __init__(self, total: int) -> None:
        self._total, self._free = total, total
        self._queue, self._returned = threading.Lock(), threading.Condition()

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        if amount < self._total // 16:  # an ordinary image never waits
            yield
            return
        amount = min(amount, self._total)
        with self._queue, self._returned:
            self._returned.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._returned:
                self._free += amount
                self._returned.notify()
