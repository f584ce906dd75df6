"""What the routes share: the settings, the analyzer, the workers and the metrics."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from maculens.analysis.results import Analysis, Options, Problem
from maculens.analyzer import Analyzer
from maculens.api.admission import Job, Ticket, Workers, stop_if_abandoned
from maculens.api.audit import record_analysis, record_problem
from maculens.api.metrics import Metrics
from maculens.api.uploads import receive_files
from maculens.errors import ImageTooLarge, Overloaded, RequestError
from maculens.imaging.decoding import open_source
from maculens.imaging.source import Source
from maculens.parallel import Crew
from maculens.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.limits = settings, settings.limits
        self.analyzer = Analyzer(
            settings.models,
            device=settings.device,
            threads=settings.threads,
            limits=self.limits,
            batching=settings.batching,
        )
        self.workers = Workers(self.analyzer.callers, settings)
        self.file_crew = Crew(self.analyzer.callers, "files")
        self.metrics = Metrics(self.workers, self.analyzer.bundles)

    async def handle(
        self, request: Request, plan: Callable[[list[bytes]], Job], *, many: bool = False
    ) -> Response:
        """Admit a request, take in its files, and give them to a worker."""
        with Ticket(self.workers) as ticket:
            with self.metrics.stages["upload"].time():
                files = await receive_files(request, self.limits, ticket, many=many)
            response = await ticket.run(request, lambda: plan(files))
        self.metrics.stages["queue"].observe(ticket.waited)
        return response

    def work_in(self, files: list[bytes]) -> int:
        """The cost of many files: at most that of four of the longest volumes."""
        work = 0
        for data in files:
            with suppress(RequestError):  # reported when the file's turn comes
                work += open_source(data, self.limits).work
        if len(files) > 1 and work > 4 * self.limits.frames:
            raise ImageTooLarge("The files hold too many frames or pixels in all. Split them.")
        return work

    def read(self, source: Source, options: Options) -> Analysis:
        start = time.perf_counter()
        analysis = self.analyzer.read(source, options, self._stage)
        seconds = time.perf_counter() - start
        self.metrics.count(analysis, seconds)
        record_analysis(analysis, seconds)
        return analysis

    def report(self, problem: Problem) -> Problem:
        self.metrics.problems.labels(problem.code).inc()
        if problem.code != Overloaded.code:  # a flood must not become a flood of log lines
            record_problem(problem.code, problem.status)
        return problem

    def _stage(self, name: str) -> AbstractContextManager[object]:
        stop_if_abandoned()
        return self.metrics.stages[name].time()


def json_reply(model: BaseModel) -> Response:
    """Serialised here, in the worker, and not by FastAPI on the event loop."""
    return Response(model.model_dump_json(), media_type="application/json")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
