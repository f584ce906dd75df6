"""Prometheus metrics. Every label comes from a fixed set, never from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from maculens.api.admission import Workers
from maculens.results import Analysis


class Metrics:
    def __init__(self, workers: Workers) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._analyses = Counter(
            "maculens_analyses",
            "Results given.",
            ["model", "status", "referred"],
            registry=registry,
        )
        self.problems = Counter(
            "maculens_problems", "Problem replies.", ["code"], registry=registry
        )
        self.seconds = Histogram(
            "maculens_analysis_seconds", "A worker's time on one file.", registry=registry
        )
        queue = Gauge("maculens_queue_requests", "Requests waiting or in work.", registry=registry)
        queue.set_function(lambda: workers.requests)
        held = Gauge("maculens_queue_bytes", "Uploaded bytes in memory.", registry=registry)
        held.set_function(lambda: workers.bytes)

    def count(self, analysis: Analysis) -> None:
        model = analysis.model.name if analysis.model else "none"
        self._analyses.labels(model, analysis.status, str(analysis.referral.required).lower()).inc()
