"""Request ids, and the log: one JSON object on each line, with nothing of the patient in it."""

import json
import logging
import re
import uuid
from contextvars import ContextVar
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maculens.analysis.results import Analysis

logger = logging.getLogger("maculens")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=+/-]{1,128}")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "maculens.api.audit.JsonLines"}},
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


def record_analysis(analysis: Analysis, seconds: float) -> None:
    fields = {
        "image_sha256": analysis.source.sha256,
        "model": analysis.model and analysis.model.model_dump(),
        "status": analysis.status,
        "cause": analysis.cause,
        "referred": analysis.referral.required,
        "seconds": round(seconds, 4),
    }
    logger.info("analysis", extra={"fields": fields})


def record_problem(code: str, status: int) -> None:
    logger.info("problem", extra={"fields": {"code": code, "status": status}})


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Take the caller's X-Request-ID, or make one, for the log, the reply and the PACS."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        offered = dict(scope.get("headers", ())).get(_HEADER, b"")
        own = offered if _PLAIN_ID.fullmatch(offered) else uuid.uuid4().hex.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, own)]
            await send(message)

        token = request_id.set(own.decode() if scope["type"] == "http" else None)
        try:
            await app(scope, receive, send_with_id)
        finally:
            request_id.reset(token)

    return identified
