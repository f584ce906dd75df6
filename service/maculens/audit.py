"""The log: one JSON object on each line, with nothing of the patient in it."""

import json
import logging
import traceback
import warnings
from contextvars import ContextVar
from datetime import UTC, datetime

from maculens.analysis.results import Analysis

logger = logging.getLogger("maculens")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "maculens.audit.JsonLines"}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "json"},
        "nowhere": {"class": "logging.NullHandler"},
    },
    "root": {"handlers": ["nowhere"]},  # other libraries quote URLs and files
    "loggers": {
        name: {"handlers": ["stderr"], "level": "INFO", "propagate": False}
        for name in ("maculens", "uvicorn")
    },
}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def record_analysis(analysis: Analysis, seconds: float | None = None) -> None:
    fields = {
        "image_sha256": analysis.source.sha256,
        "model": analysis.model and analysis.model.model_dump(),
        "status": analysis.status,
        "cause": analysis.cause,
        "referred": analysis.referral.required,
        "seconds": seconds and round(seconds, 4),
    }
    logger.info("analysis", extra={"fields": fields})


def record_problem(code: str, status: int) -> None:
    logger.info("problem", extra={"fields": {"code": code, "status": status}})


def record_unexpected(error: Exception) -> None:
    """A library's message may quote the file, so only the type and the place are logged."""
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Unexpected %s\n%s", type(error).__name__, place)


def keep_warnings_quiet() -> None:
    """For our own commands. A decoder's warning may quote the file."""
    warnings.filterwarnings("ignore", module=r"(pydicom|pynetdicom|PIL)\b")
