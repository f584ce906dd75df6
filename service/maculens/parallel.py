"""Work on many items at once, with the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Crew:
    """Threads that callers share, so that the work in hand is bounded however many call."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool, self._ahead = ThreadPoolExecutor(threads, name), 2 * threads

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Unlike `Executor.map`, it runs only a little ahead: memory is flat, and a stop quick."""
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(copy_context().run, work, item))
                if len(pending) > self._ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
