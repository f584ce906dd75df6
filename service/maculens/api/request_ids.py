"""Request ids, for the log, the reply and the PACS."""

import random
import re
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maculens.audit import request_id

_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=+/-]{1,128}")


def id_header(headers: Iterable[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """The caller's X-Request-ID, or a new one."""
    offered = dict(headers).get(_HEADER, b"")
    return _HEADER, offered if _PLAIN_ID.fullmatch(offered) else b"%032x" % random.getrandbits(128)


def with_request_ids(app: ASGIApp) -> ASGIApp:
    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        _, own = header = id_header(scope.get("headers", ()))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        token = request_id.set(own.decode() if scope["type"] == "http" else None)
        try:
            await app(scope, receive, send_with_id)
        finally:
            request_id.reset(token)

    return identified
