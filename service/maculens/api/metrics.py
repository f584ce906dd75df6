"""Prometheus metrics of all workers. Every label comes from a fixed set, never from a request."""

import time
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, product

import psutil
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from maculens.analysis.results import Analysis
from maculens.api.ledger import Ledger
from maculens.errors import RequestError

STAGES = ("upload", "queue", "decode", "prepare", "trunk", "head", "render")
CODES = sorted(
    {kind.code for kind in RequestError.__subclasses__()}
    | {"client_gone", "not_found", "method_not_allowed", "bad_request", "internal_error"}
)
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_OUTCOMES = (("ok", "false"), ("ok", "true"), ("ungradable", "true"), ("unsupported", "true"))


def _results(models: Iterable[str]) -> list[tuple[str, ...]]:
    return [
        *((model, *each) for model, each in product(sorted(models), _OUTCOMES)),
        ("none", *_OUTCOMES[-1]),
    ]


def counters(models: Iterable[str]) -> list[Hashable]:
    """The ledger's columns. Each series begins at zero, so that a rate sees its first event."""
    timings = product(("analysis", *STAGES), ("sum", *range(len(_SECONDS) + 1)))
    return [*dict.fromkeys(_results(models)), *CODES, *timings]


class Metrics(Collector):
    def __init__(self, ledger: Ledger, models: Iterable[str]) -> None:
        self._ledger, self._results = ledger, _results(models)

    def count(self, analysis: Analysis, seconds: float) -> None:
        self.observe("analysis", seconds)
        model = analysis.model.name if analysis.model else "none"
        self._ledger.add((model, analysis.status, str(analysis.referral.required).lower()))

    def problem(self, code: str) -> None:
        self._ledger.add(code if code in CODES else "bad_request")

    def observe(self, name: str, seconds: float) -> None:
        self._ledger.add((name, "sum"), seconds)
        self._ledger.add((name, bisect_left(_SECONDS, seconds)))

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.observe(stage, time.perf_counter() - start)

    def collect(self) -> Iterator[Metric]:
        total = self._ledger.total
        analyses = CounterMetricFamily(
            "maculens_analyses", "Results given.", labels=["model", "status", "referred"]
        )
        for labels in self._results:
            analyses.add_metric(labels, total(labels))
        problems = CounterMetricFamily("maculens_problems", "Problem replies.", labels=["code"])
        for code in CODES:
            problems.add_metric([code], total(code))
        stages = HistogramMetricFamily("maculens_stage_seconds", "One step.", labels=["stage"])
        for stage in STAGES:
            stages.add_metric([stage], *self._histogram(stage))
        yield from (analyses, problems, stages)
        yield HistogramMetricFamily(
            "maculens_analysis_seconds",
            "A worker's time on one file.",
            *self._histogram("analysis"),
        )
        yield GaugeMetricFamily(
            "maculens_queue_requests", "Requests waiting or in work.", total("requests")
        )
        yield GaugeMetricFamily(
            "maculens_queue_bytes", "Uploaded and pulled bytes in memory.", total("bytes")
        )
        resident = []
        for pid in self._ledger.each("pid"):
            with suppress(psutil.Error):
                resident.append(psutil.Process(int(pid)).memory_info().rss)
        yield GaugeMetricFamily("maculens_workers", "Worker processes.", len(resident))
        yield GaugeMetricFamily("process_resident_memory_bytes", "Of all workers.", sum(resident))

    def _histogram(self, name: str) -> tuple[list[tuple[str, float]], float]:
        counts = accumulate(self._ledger.total((name, n)) for n in range(len(_SECONDS) + 1))
        limits = [*(str(float(limit)) for limit in _SECONDS), "+Inf"]
        return list(zip(limits, counts, strict=True)), self._ledger.total((name, "sum"))
