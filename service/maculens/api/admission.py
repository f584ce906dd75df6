"""The worker threads, and the bounded queue in front of them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from maculens.errors import Overloaded

T = TypeVar("T")
_FULL = "The service is full. Try again shortly."


class Workers:
    """Only the event loop touches the counts, so they need no lock."""

    def __init__(self, threads: int, *, max_requests: int, max_bytes: int) -> None:
        self.pool = ThreadPoolExecutor(threads, "maculens")
        self.max_requests, self.max_bytes = max_requests, max_bytes
        self.requests = self.bytes = 0

    def check_room(self) -> None:
        if self.requests >= self.max_requests:
            raise Overloaded(_FULL)


class Ticket:
    """One request's share. While it uploads it holds bytes only, so a slow client blocks nobody."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.size = 0

    def __enter__(self) -> Self:
        self._workers.check_room()
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.bytes -= self.size

    def hold(self, size: int) -> None:
        others = self._workers.bytes - self.size
        if others and self._workers.bytes + size > self._workers.max_bytes:
            raise Overloaded(_FULL)
        self._workers.bytes += size
        self.size += size

    async def run(self, work: Callable[[], T]) -> T:
        workers = self._workers
        workers.check_room()
        workers.requests += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(workers.pool, work)
        finally:
            workers.requests -= 1
