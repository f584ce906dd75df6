"""The worker threads, and the bounded queue in front of them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from fastapi import Response

from maculens.errors import Overloaded
from maculens.settings import Settings

T = TypeVar("T")
LIGHT = 16
_FULL = "The service is full. Try again shortly."


@dataclass(frozen=True)
class Job:
    """What is left to do once the headers are read. `work` is its cost in ordinary images."""

    work: int
    run: Callable[[], Response]


class Workers:
    """Heavy jobs have threads of their own, so that a photograph never waits behind volumes.

    Only the event loop touches the counts, so they need no lock.
    """

    def __init__(self, threads: int, settings: Settings) -> None:
        self.light = ThreadPoolExecutor(threads, "light")
        self.heavy = ThreadPoolExecutor(max(threads // 2, 2), "heavy")
        self.settings = settings
        self.requests = self.work = 0
        self.sizes: dict[Ticket, int] = {}

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())


class Ticket:
    """One request's share. While it uploads it holds bytes only, so a slow client blocks nobody."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.size = 0

    def __enter__(self) -> Self:
        self._check_room()
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.sizes.pop(self, None)

    def hold(self, size: int) -> None:
        """The largest upload is not counted, so one volume fits and shuts nobody out."""
        sizes = self._workers.sizes
        sizes[self] = self.size = self.size + size
        if self._workers.bytes - max(sizes.values()) > self._workers.settings.max_queue_mb * 1e6:
            raise Overloaded(_FULL)

    async def run(self, plan: Callable[[], Job]) -> Response:
        def start() -> Response | Job:
            job = plan()
            return job if job.work > LIGHT else job.run()

        workers = self._workers
        self._check_room()
        workers.requests += 1
        try:
            outcome = await _in_pool(workers.light, start)
            return await self._run_heavy(outcome) if isinstance(outcome, Job) else outcome
        finally:
            workers.requests -= 1

    async def _run_heavy(self, job: Job) -> Response:
        workers = self._workers
        if workers.work and workers.work + job.work > workers.settings.max_queue_work:
            raise Overloaded(_FULL)
        workers.work += job.work
        try:
            return await _in_pool(workers.heavy, job.run)
        finally:
            workers.work -= job.work

    def _check_room(self) -> None:
        if self._workers.requests >= self._workers.settings.max_queue:
            raise Overloaded(_FULL)


async def _in_pool(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, work)
