"""`maculens watch`: report each of the PACS's eye studies once it has stopped growing.

The PACS is the queue: a study whose images have no current report is work to do. What is kept here
only saves asking again, so a crash, an outage or a second watcher loses and doubles nothing.
"""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge

from maculens.analyzer import Analyzer
from maculens.audit import logger, record_analysis, record_unexpected
from maculens.documents.codes import derived_id
from maculens.documents.study_files import coverage, is_reported
from maculens.errors import ModelMissing, PacsBusy, RequestError, StudyNotFound
from maculens.pacs import exchange
from maculens.pacs.client import Found, Pacs
from maculens.settings import Settings
from maculens.visits import Visits

AT_ONCE = 4  # studies, so that a slow one holds up no other
LONGEST_PAUSE = 5  # seconds between searches, and after a study's first failures
LONGEST_BACKOFF = 300
LOOK_AGAIN = 3600  # at a reported study whose count has not changed: an image may have been swapped


@dataclass
class _Seen:
    instances: float | None
    since: float
    """When it was first seen without its report."""
    images: str = ""
    changed: float = 0
    due: float = 0
    reported: bool = False
    failures: int = 0


class Watcher:
    def __init__(
        self,
        settings: Settings,
        analyzer: Analyzer,
        settle: float,
        since: str | None,
        modalities: Sequence[str],
    ) -> None:
        self._settings, self._analyzer, self._settle = settings, analyzer, settle
        self._since, self._modalities = since, modalities
        self._seen: dict[str, _Seen] = {}
        self._in_work: dict[str, Future[None]] = {}
        self._pool, self._busy_until = ThreadPoolExecutor(AT_ONCE, "studies"), 0.0
        self.stop = threading.Event()
        self.registry = registry = CollectorRegistry()
        self._reports = Counter(
            "maculens_watch_reports", "Studies reported.", ["action"], registry=registry
        )
        self._failures = Counter(
            "maculens_watch_failures",
            "Searches and studies that failed.",
            ["code"],
            registry=registry,
        )
        for code in ("pacs_failed", "pacs_timeout", "pacs_busy", "model_missing", "internal_error"):
            self._failures.labels(code)
        self._searched = Gauge(
            "maculens_watch_last_search_timestamp_seconds",
            "The last search that worked.",
            registry=registry,
        )
        self._searched.set_to_current_time()
        waiting = Gauge(
            "maculens_watch_waiting_studies", "Studies with no current report.", registry=registry
        )
        waiting.set_function(lambda: len(self._waiting()))
        oldest = Gauge(
            "maculens_watch_oldest_waiting_seconds",
            "How long the oldest has waited.",
            registry=registry,
        )
        oldest.set_function(
            lambda: max((time.monotonic() - s.since for s in self._waiting()), default=0)
        )

    def run(self) -> None:
        """Until `stop` is set. Studies in work are then finished."""
        pause = min(max(self._settle / 4, 0.2), LONGEST_PAUSE)
        while not self.stop.is_set():
            started = time.monotonic()
            self._search()
            now = time.monotonic()
            # A large archive is left in peace for most of the time.
            self.stop.wait(max(pause, 4 * min(now - started, 1), self._busy_until - now))
        self._pool.shutdown(cancel_futures=True)

    def run_once(self) -> bool:
        """Report what is there and stays as it is. Says whether nothing failed."""
        found = self._search()
        wait(self._in_work.values())
        if any(not each.failures for each in self._waiting()):
            self.stop.wait(self._settle)
            found = self._search()
            wait(self._in_work.values())
        return found and not any(each.failures for each in self._waiting())

    def _waiting(self) -> list[_Seen]:
        return [each for each in list(self._seen.values()) if not each.reported]

    def _search(self) -> bool:
        try:
            with Pacs(self._settings) as pacs:
                found = pacs.find_studies(self._modalities, self._since)
        except Exception as error:
            self._failed(error, None)
            return False
        self._searched.set_to_current_time()
        now = time.monotonic()
        self._seen = {f.uid: self._seen.get(f.uid) or _Seen(f.instances, now) for f in found}
        self._in_work = {uid: work for uid, work in self._in_work.items() if not work.done()}
        for study in found:
            seen = self._seen[study.uid]
            if study.uid not in self._in_work and (
                now >= seen.due or study.instances != seen.instances
            ):
                self._in_work[study.uid] = self._pool.submit(self._attend, study, seen)
        return True

    def _attend(self, study: Found, seen: _Seen) -> None:
        seen.instances = study.instances
        if time.monotonic() < self._busy_until:
            return
        try:
            with Pacs(self._settings) as pacs:
                self._report_if_settled(pacs, study, seen)
            seen.failures = 0
        except StudyNotFound:  # deleted since the search
            seen.due = time.monotonic() + LONGEST_PAUSE
        except Exception as error:
            seen.failures += 1
            patient = isinstance(error, RequestError) and error.status >= 500 and seen.failures < 60
            seen.due = time.monotonic() + min(
                0.5 * seen.failures, LONGEST_PAUSE if patient else LONGEST_BACKOFF
            )
            self._failed(error, study.uid)

    def _report_if_settled(self, pacs: Pacs, study: Found, seen: _Seen) -> None:
        listed, now = pacs.list_study(study.uid), time.monotonic()
        if (images := coverage(listed)) != seen.images:
            seen.images, seen.changed = images, now
        if not is_reported(listed):
            seen.since, seen.reported = now if seen.reported else seen.since, False
            if now < (settled := seen.changed + self._settle):
                seen.due = settled
                return
            visits = Visits(self._analyzer, pictures=True)
            visit = exchange.pull(pacs, visits, study.uid, listed, may_be_lost=True)
            if exchange.lacks_a_model(visit):
                raise ModelMissing("The study has an image whose model is not loaded.")
            # An image that came meanwhile, or another watcher's report, makes this one stale.
            listed = pacs.list_study(study.uid)
            if coverage(listed) != images or is_reported(listed):
                seen.due = 0
                return
            exchange.report(pacs, visit, listed, self._forward())
            self._reports.labels(visit.study.referral.action).inc()
            for result in filter(None, (image.result for image in visit.images)):
                record_analysis(result)
            logger.info("reported", extra={"fields": {"study": _alias(study.uid)}})
        uncounted = max(self._settle, LONGEST_PAUSE) if study.instances is None else math.inf
        seen.reported, seen.due = True, now + min(LOOK_AGAIN, uncounted)

    def _forward(self) -> "partial[None] | None":
        if not self._settings.archive_host:
            return None
        from maculens.pacs.archive import send_to_archive

        return partial(send_to_archive, self._settings)

    def _failed(self, error: Exception, study: str | None) -> None:
        if isinstance(error, PacsBusy):
            self._busy_until = time.monotonic() + error.seconds
        if not isinstance(error, RequestError):
            record_unexpected(error)
        code, detail = (
            (error.code, str(error))
            if isinstance(error, RequestError)
            else ("internal_error", None)
        )
        self._failures.labels(code).inc()
        logger.warning(
            "failure",
            extra={"fields": {"code": code, "detail": detail, "study": study and _alias(study)}},
        )


def _alias(study: str) -> str:
    """A UID identifies a visit, so the log has a hash of it."""
    return derived_id(study).hex[:12]
