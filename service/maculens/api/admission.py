"""The worker threads, and the bounded queue in front of them."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Self, TypeVar

from fastapi import Request, Response

from maculens.api.ledger import Ledger
from maculens.errors import ClientGone, Overloaded
from maculens.settings import Settings

T = TypeVar("T")
LIGHT = 16
# Shares of the room for uploads. Large ones, stalled or not, cannot take all of it.
SMALL, KEPT_FOR_SMALL = 1 / 16, 1 / 4
FULL = "The service is full. Try again shortly."
_current: ContextVar["Ticket"] = ContextVar("ticket")


@dataclass(frozen=True)
class Job:
    """What is left to do once the headers are read. `work` is its cost in ordinary images."""

    work: int
    run: Callable[[], Response]


class Workers:
    """Heavy jobs have threads of their own, so that a photograph never waits behind volumes."""

    def __init__(self, threads: int, settings: Settings, ledger: Ledger) -> None:
        self.light = ThreadPoolExecutor(threads, "light")
        self.heavy = ThreadPoolExecutor(max(threads // 2, 2), "heavy")
        self.settings, self.ledger = settings, ledger
        self._sizes: dict[Ticket, int] = {}
        self._counting = threading.Lock()

    def is_full(self) -> bool:
        return self.ledger.total("requests") >= self.settings.max_queue

    def record(self, ticket: "Ticket", size: int) -> None:
        """The largest upload is not counted, so one volume fits and shuts nobody out."""
        with self._counting:
            self.ledger.add("bytes", size - self._sizes.pop(ticket, 0))
            if size:
                self._sizes[ticket] = size
            self.ledger.set("largest", max(self._sizes.values(), default=0))
        room = self.settings.max_queue_mb * 1e6
        room *= 1 if size < SMALL * room else 1 - KEPT_FOR_SMALL
        if size and self.ledger.total("bytes") - max(self.ledger.each("largest")) > room:
            raise Overloaded(FULL)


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
        self.release()

    def hold(self, size: int) -> None:
        self.size += size
        self._workers.record(self, self.size)

    def release(self) -> None:
        self.hold(-self.size)

    async def run(self, request: Request, plan: Callable[[], Job]) -> Response:
        def start() -> Response | Job:
            job = plan()
            return job if job.work > LIGHT else job.run()

        workers = self._workers
        if workers.is_full():
            raise Overloaded(FULL)
        watch = asyncio.create_task(self._watch(request))
        try:
            with workers.ledger.holding("requests", 1):
                outcome = await self._in_pool(workers.light, start)
                return await self._run_heavy(outcome) if isinstance(outcome, Job) else outcome
        finally:
            watch.cancel()

    async def _run_heavy(self, job: Job) -> Response:
        workers = self._workers
        queued = workers.ledger.total("work")
        if queued and queued + job.work > workers.settings.max_queue_work:
            raise Overloaded(FULL)
        with workers.ledger.holding("work", job.work):
            return await self._in_pool(workers.heavy, job.run)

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
