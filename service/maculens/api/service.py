"""What the routes share: the settings, the analyzer, the workers and the metrics."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Request, Response

from maculens.analyzer import Analyzer
from maculens.api.admission import Ticket, Workers
from maculens.api.metrics import Metrics
from maculens.api.uploads import Upload, receive
from maculens.inference.runtime import usable_cores
from maculens.results import Analysis, Options
from maculens.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        threads = settings.threads or usable_cores()
        self.settings = settings
        self.analyzer = Analyzer(
            settings.models,
            device=settings.device,
            threads=threads,
            max_pixels=int(settings.max_megapixels * 1e6),
        )
        self.workers = Workers(
            threads, max_requests=settings.max_queue, max_bytes=int(settings.max_queue_mb * 1e6)
        )
        self.metrics = Metrics(self.workers)

    async def handle(self, request: Request, work: Callable[[Upload], Response]) -> Response:
        """Admit a request, take in its body, and give it to a worker."""
        with Ticket(self.workers) as ticket:
            upload = await receive(request, int(self.settings.max_upload_mb * 1e6), ticket)
            return await ticket.run(lambda: work(upload))

    def analyze(self, data: bytes, options: Options) -> Analysis:
        with self.metrics.seconds.time():
            analysis = self.analyzer.analyze(data, **options.model_dump())
        self.metrics.count(analysis)
        return analysis


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
