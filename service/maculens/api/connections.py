"""uvicorn's HTTP connections, with a deadline for each request, and less work on uploads."""

import asyncio

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from maculens.api.problems import FULL_PROBLEM, FULL_REPLY
from maculens.api.request_ids import id_header
from maculens.api.service import Service


class Connection(HttpToolsProtocol):
    """uvicorn waits for ever for a request that never begins, or whose headers never end.

    Under a flood most replies are refusals. Sent from here, they cost less than from the
    application.
    """

    service: Service
    """Set before the server starts."""
    _timer: asyncio.TimerHandle | None = None
    _refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_a_request(True)

    def on_headers_complete(self) -> None:
        self._refused = self.service.workers.is_full() and self._is_plain_upload()
        self._expect_a_request(self._refused)
        if self._refused:
            self._refuse()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._refused:
            return
        if len(body) > HIGH_WATER_LIMIT and not self.cycle.body and self._is_sized():
            self.cycle.body = b""  # type: ignore[assignment]  # a bytearray would copy it twice
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._refused:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._expect_a_request(not self.pipeline)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_a_request(False)
        super().connection_lost(exc)

    def _is_sized(self) -> bool:
        """Its body then comes in one piece for each read, and not in countless small chunks."""
        return b"content-length" in dict(self.headers)

    def _is_plain_upload(self) -> bool:
        """Any other request needs uvicorn's bookkeeping, and is left to the application."""
        parser, answering = self.parser, self.cycle and not self.cycle.response_complete
        special = self.expect_100_continue or parser.should_upgrade() or self.flow.write_paused
        lasting = parser.get_http_version() == "1.1" and parser.should_keep_alive()
        return parser.get_method() == b"POST" and lasting and not (answering or special)

    def _refuse(self) -> None:
        self.service.report(FULL_PROBLEM)
        usual = self.server_state.default_headers
        headers = (*usual, *FULL_REPLY.raw_headers, id_header(self.headers))
        lines = b"".join([b"%s: %s\r\n" % header for header in headers])
        self.transport.write(STATUS_LINE[FULL_PROBLEM.status] + lines + b"\r\n" + FULL_REPLY.body)

    def _expect_a_request(self, expected: bool) -> None:
        if self._timer:
            self._timer.cancel()
        patience = self.service.settings.idle_seconds
        self._timer = self.loop.call_later(patience, self.transport.close) if expected else None
