"""What the routes share: the settings, the analyzer, the workers and the metrics."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from maculens.analysis.results import Analysis, Options, Problem
from maculens.analyzer import Analyzer, Canvases
from maculens.api.admission import Job, Ticket, Workers, stop_if_abandoned
from maculens.api.ledger import Ledger, SharedBudget
from maculens.api.metrics import Metrics, counters
from maculens.api.uploads import Form, Upload, form_of, receive_parts
from maculens.audit import record_analysis, record_problem
from maculens.bundle.folders import bundle_names
from maculens.bundle.runtime import Neighbours, usable_cores
from maculens.errors import ImageTooLarge, InvalidOption, Overloaded, RequestError
from maculens.imaging.decoding import open_source
from maculens.imaging.source import Source
from maculens.parallel import OrderedPool
from maculens.settings import Settings


class Shared(NamedTuple):
    """What one of several worker processes has in common with the others."""

    memory: Any
    workers: int


class Service:
    def __init__(self, settings: Settings, shared: Shared | None = None) -> None:
        self.settings, self.limits = settings, settings.limits
        memory, processes = shared or (None, 1)
        cores = settings.threads or usable_cores()
        self.ledger = Ledger(counters(bundle_names(settings.models)), memory, processes)
        self.analyzer = Analyzer(
            settings.models,
            device=settings.device,
            threads=max(cores // processes, 1),
            limits=self.limits,
            neighbours=Neighbours(cores, lambda: 2 * self.ledger.total("requests") <= cores),
        )
        self.analyzer.memory = SharedBudget(self.ledger, self.limits.decoding_bytes)
        self.workers = Workers(self.analyzer.callers, settings, self.ledger)
        self.file_pool = OrderedPool(max(self.analyzer.callers, cores), "files")
        self.metrics = Metrics(self.ledger, self.analyzer.bundles)

    async def handle(
        self,
        request: Request,
        plan: Callable[[Form], Job],
        *,
        many: bool = False,
        files: Collection[str] = ("file",),
        fields: Collection[str] = tuple(Options.model_fields),
    ) -> Response:
        """Admit a request, take in its files, and give them to a worker."""
        with Ticket(self.workers) as ticket:
            with self.metrics.timing("upload"):
                parts = await receive_parts(
                    request, self.limits, ticket, self.settings.idle_seconds, many=many
                )
            response = await ticket.run(
                request, lambda: plan(form_of(request, parts, files, fields))
            )
        self.metrics.observe("queue", ticket.waited)
        return response

    def options(self, request: Request, queried: Options, form: Form) -> Options:
        """An option may be a field of the form as well as a part of the query."""
        given = {name: text for name, text in form.fields.items() if name in Options.model_fields}
        if not given:
            return queried
        asked = self.analyzer.check_options(dict(queried) | given)
        for name in given:
            if name in request.query_params and getattr(asked, name) != getattr(queried, name):
                raise InvalidOption(f"{name}: the form and the query differ")
        return asked

    def work_in(self, files: list[Upload]) -> int:
        """The cost of many files: at most that of four of the longest volumes."""
        work = 0
        for file in files:
            with suppress(RequestError):  # reported when the file's turn comes
                work += open_source(file.data, self.limits).work
        if len(files) > 1 and work > 4 * self.limits.frames:
            raise ImageTooLarge("The files hold too many frames or pixels in all. Split them.")
        return work

    def read(self, source: Source, asked: Options, *, canvases: Canvases | None = None) -> Analysis:
        start = time.perf_counter()
        analysis = self.analyzer.read(source, asked, self._stage, canvases)
        seconds = time.perf_counter() - start
        self.metrics.count(analysis, seconds)
        record_analysis(analysis, seconds)
        return analysis

    def report(self, problem: Problem) -> Problem:
        self.metrics.problem(problem.code)
        if problem.code != Overloaded.code:  # a flood must not become a flood of log lines
            record_problem(problem.code, problem.status)
        return problem

    def _stage(self, name: str) -> AbstractContextManager[object]:
        stop_if_abandoned()
        return self.metrics.timing(name)


def json_reply(model: BaseModel) -> Response:
    """Serialised here, in the worker, and not by FastAPI on the event loop."""
    return Response(model.model_dump_json(), media_type="application/json")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
