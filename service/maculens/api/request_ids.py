"""Request ids, for the log, the reply and the PACS."""

import random
import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maculens.audit import request_id

_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=+/-]{1,128}")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Take the caller's X-Request-ID, or make one."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        offered = dict(scope.get("headers", ())).get(_HEADER, b"")
        own = offered if _PLAIN_ID.fullmatch(offered) else b"%032x" % random.getrandbits(128)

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
