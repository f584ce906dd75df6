"""Errors as RFC 9457 problem replies."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from maculens.analysis.results import Problem, status_title
from maculens.api.admission import FULL
from maculens.api.service import Service
from maculens.audit import record_unexpected
from maculens.errors import ClientGone, InvalidOption, Overloaded, RequestError, describe

MEDIA_TYPE = "application/problem+json"


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can end in these problems."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {s: {"description": status_title(s), "content": content} for s in statuses}


def to_problem(error: Exception) -> Problem:
    if isinstance(error, RequestValidationError):
        error = InvalidOption(describe(error.errors()))
    if isinstance(error, RequestError):
        return Problem.of(error)
    if isinstance(error, ClientGone):
        status, code, detail = 408, "client_gone", "The connection closed before the answer."
    elif isinstance(error, HTTPException):
        status, detail = error.status_code, "No such route or method. See /docs."
        code = HTTPStatus(status).name.lower()
    else:
        record_unexpected(error)
        status, code, detail = 500, "internal_error", "The request failed. The log has the place."
    return Problem(title=status_title(status), status=status, code=code, detail=detail)


def _response(problem: Problem, error: Exception) -> Response:
    headers: Mapping[str, str] | None = getattr(error, "headers", None)
    return Response(problem.model_dump_json(), problem.status, headers, MEDIA_TYPE)


# Under a flood most replies are this one, so it is made once, and sent before routing.
FULL_PROBLEM = Problem.of(Overloaded(FULL))
FULL_REPLY = _response(FULL_PROBLEM, Overloaded())


def answer_with_problems(app: FastAPI, service: Service) -> None:
    async def reply(_: Request, error: Exception) -> Response:
        return _response(service.report(to_problem(error)), error)

    def catch_all(app: ASGIApp) -> ASGIApp:
        """Starlette raises again after its own handler for 500, and uvicorn logs the message."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") == "POST" and service.workers.is_full():
                service.report(FULL_PROBLEM)
                return await FULL_REPLY(scope, receive, send)
            try:
                await app(scope, receive, send)
            except Exception as error:
                if scope["type"] != "http":
                    raise
                await (await reply(Request(scope), error))(scope, receive, send)

        return guarded

    app.add_middleware(catch_all)
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, reply)
