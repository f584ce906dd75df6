"""The worker threads, and the bounded queue in front of them."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Self, TypeVar

from fastapi import Request, Response

from maculens.errors import ClientGone, Overloaded
from maculens.settings import Settings

T = TypeVar("T")
LIGHT = 16
_FULL = "The service is full. Try again shortly."
_current: ContextVar["Ticket"] = ContextVar("ticket")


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

    def check_room(self) -> None:
        if self.requests >= self.settings.max_queue:
            raise Overloaded(_FULL)


class Ticket:
    """One request's share. While it uploads it holds bytes only, so a slow client blocks nobody."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.size = 0
        self.waited = 0.0
        """Seconds in the queue."""
        self.abandoned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.sizes.pop(self, None)

    def hold(self, size: int) -> None:
        """The largest upload is not counted, so one volume fits and shuts nobody out."""
        sizes = self._workers.sizes
        sizes[self] = self.size = self.size + size
        if self._workers.bytes - max(sizes.values()) > self._workers.settings.max_queue_mb * 1e6:
            raise Overloaded(_FULL)

    async def run(self, request: Request, plan: Callable[[], Job]) -> Response:
        def start() -> Response | Job:
            job = plan()
            return job if job.work > LIGHT else job.run()

        workers = self._workers
        workers.check_room()
        workers.requests += 1
        watch = asyncio.create_task(self._watch(request))
        try:
            outcome = await self._in_pool(workers.light, start)
            return await self._run_heavy(outcome) if isinstance(outcome, Job) else outcome
        finally:
            watch.cancel()
            workers.requests -= 1

    async def _run_heavy(self, job: Job) -> Response:
        workers = self._workers
        if workers.work and workers.work + job.work > workers.settings.max_queue_work:
            raise Overloaded(_FULL)
        workers.work += job.work
        try:
            return await self._in_pool(workers.heavy, job.run)
        finally:
            workers.work -= job.work

    async def _in_pool(self, pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        queued = time.perf_counter()

        def begin() -> T:
            self.waited += time.perf_counter() - queued
            _current.set(self)
            stop_if_abandoned()
            return work()

        return await asyncio.wrap_future(pool.submit(copy_context().run, begin))

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.abandoned = True


def stop_if_abandoned() -> None:
    """For a worker to call between the steps of a request."""
    if _current.get().abandoned:
        raise ClientGone
