"""What the routes share: the settings, the analyzer, the workers and the metrics."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from maculens.analyzer import Analyzer
from maculens.api.admission import Job, Ticket, Workers
from maculens.api.metrics import Metrics
from maculens.api.uploads import receive_files
from maculens.errors import ImageTooLarge, RequestError
from maculens.imaging.decoding import open_source
from maculens.imaging.source import Source
from maculens.inference.runtime import usable_cores
from maculens.results import Analysis, Options
from maculens.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        threads = settings.threads or usable_cores()
        self.settings, self.limits = settings, settings.limits
        self.analyzer = Analyzer(
            settings.models, device=settings.device, threads=threads, limits=self.limits
        )
        self.workers = Workers(threads, settings)
        self.metrics = Metrics(self.workers)

    async def handle(
        self, request: Request, plan: Callable[[list[bytes]], Job], *, many: bool = False
    ) -> Response:
        """Admit a request, take in its files, and give them to a worker."""
        with Ticket(self.workers) as ticket:
            files = await receive_files(request, self.limits, ticket, many=many)
            return await ticket.run(lambda: plan(files))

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
        with self.metrics.seconds.time():
            analysis = self.analyzer.read(source, options)
        self.metrics.count(analysis)
        return analysis


def json_reply(model: BaseModel) -> Response:
    """Serialised here, in the worker, and not by FastAPI on the event loop."""
    return Response(model.model_dump_json(), media_type="application/json")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
