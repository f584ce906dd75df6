"""Prometheus metrics. Every label comes from a fixed set, never from a request."""

from collections.abc import Iterable
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from maculens.analysis.results import Analysis
from maculens.api.admission import Workers

STAGES = ("upload", "queue", "decode", "prepare", "trunk", "head", "render")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, workers: Workers, models: Iterable[str]) -> None:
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
        self._seconds = Histogram(
            "maculens_analysis_seconds", "A worker's time on one file.", registry=registry
        )
        stages = Histogram(
            "maculens_stage_seconds", "One step.", ["stage"], buckets=_SECONDS, registry=registry
        )
        self.stages = {name: stages.labels(name) for name in STAGES}
        # A rate misses the first event of a series that did not begin at zero.
        for model, outcome in product(
            models, (("ok", "false"), ("ok", "true"), ("ungradable", "true"))
        ):
            self._analyses.labels(model, *outcome)
        for code in ("internal_error", "overloaded", "pacs_failed", "pacs_timeout"):
            self.problems.labels(code)
        queue = Gauge("maculens_queue_requests", "Requests waiting or in work.", registry=registry)
        queue.set_function(lambda: workers.requests)
        held = Gauge("maculens_queue_bytes", "Uploaded bytes in memory.", registry=registry)
        held.set_function(lambda: workers.bytes)

    def count(self, analysis: Analysis, seconds: float) -> None:
        self._seconds.observe(seconds)
        model = analysis.model.name if analysis.model else "none"
        self._analyses.labels(model, analysis.status, str(analysis.referral.required).lower()).inc()
