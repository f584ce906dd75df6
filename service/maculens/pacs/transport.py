"""HTTP calls to the configured PACS, each within a size and a time. Its errors become ours here."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import NamedTuple

import httpx2

from maculens.errors import MalformedUpload, PacsBusy, PacsFailed, PacsTimeout, UploadTooLarge
from maculens.pacs.multipart import Part, splitter_for
from maculens.settings import Settings

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs URLs, which hold UIDs
TRANSFER_TIMEOUTS = 10  # how many times the timeout one whole call may take
FIRST_PAUSE, LONGEST_WAIT = 0.2, 3600
_PASSING = (408, 429, 502, 503, 504)
UNUSABLE = "The PACS cannot be reached, or its reply is unusable. Try again."


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    parts: list[bytes]
    """The body, or each part of a multipart one."""


class Transport:
    """It is asynchronous inside, since only then can a reply that drips be cut off on time."""

    def __init__(
        self, settings: Settings, request_id: str | None, hold: Callable[[int], None]
    ) -> None:
        self._settings, self._hold, self._loop = settings, hold, asyncio.Runner()
        password, user = settings.pacs_password.get_secret_value(), settings.pacs_username
        secure = str(settings.pacs_url).startswith("https")
        # The address comes from the settings alone: no proxy variable, no redirect.
        self._client = httpx2.AsyncClient(
            base_url=str(settings.pacs_url),
            auth=(user, password) if user else None,
            headers={"Accept-Encoding": "identity"}
            | ({"X-Request-ID": request_id} if request_id else {}),
            verify=ssl.create_default_context(cafile=settings.pacs_ca)
            if settings.pacs_ca or secure
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            timeout=settings.pacs_timeout,
            trust_env=False,
        )

    def close(self) -> None:
        self._loop.run(self._client.aclose())
        self._loop.close()

    def call(
        self,
        path: str,
        headers: Mapping[str, str],
        *,
        expected: Collection[int] = (200,),
        limit: int,
        body: bytes | None = None,
    ) -> Reply:
        """A GET, or with a body a POST. Any status but those expected is a fault."""
        reply = self._loop.run(self._with_retries(path, headers, limit, body))
        if reply.status == 429:
            raise PacsBusy(_retry_after(reply) or 1)
        if reply.status == 206:
            raise PacsFailed("The PACS sent only a part of what was asked for. Try again.")
        if reply.status not in expected:
            advice = "Try again" if reply.status >= 500 else "Check its address and credentials"
            raise PacsFailed(f"The PACS answered {reply.status}. {advice}.")
        return reply

    async def _with_retries(
        self, path: str, headers: Mapping[str, str], limit: int, body: bytes | None
    ) -> Reply:
        for attempt in range(1, self._settings.pacs_attempts):
            pause = FIRST_PAUSE * 2 ** (attempt - 1)
            with suppress(ConnectionError):
                reply = await self._once(path, headers, limit, body, last=False)
                pause = _retry_after(reply) or pause
                if reply.status not in _PASSING or pause > self._settings.pacs_timeout:
                    return reply
            await asyncio.sleep(pause)
        return await self._once(path, headers, limit, body, last=True)

    async def _once(
        self, path: str, headers: Mapping[str, str], limit: int, body: bytes | None, *, last: bool
    ) -> Reply:
        method, sent = "GET" if body is None else "POST", {**headers, **self._bearer()}
        try:
            async with (
                asyncio.timeout(TRANSFER_TIMEOUTS * self._settings.pacs_timeout),
                self._client.stream(method, path, headers=sent, content=body) as response,
            ):
                parts = await self._body(response, limit)
                return Reply(response.status_code, response.headers, parts)
        except (TimeoutError, httpx2.TimeoutException):
            raise PacsTimeout("The PACS did not answer in time. Try again.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, MalformedUpload, OSError) as error:
            if "CERTIFICATE" in str(error).upper():
                raise PacsFailed(
                    "The PACS's certificate is not trusted. Set MACULENS_PACS_CA."
                ) from None
            raise (PacsFailed(UNUSABLE) if last else ConnectionError()) from None

    async def _body(self, response: httpx2.Response, limit: int) -> list[bytes]:
        """Written once, as it arrives, so that a volume takes no more memory than its size."""
        splitter = (
            splitter_for(response.headers.get("content-type", "")) if response.is_success else None
        )
        parts, size = splitter.parts if splitter else [Part()], 0
        write = splitter.write if splitter else parts[0].body.write
        async for chunk in response.aiter_bytes():
            size += len(chunk)
            if max(size, int(response.headers.get("content-length", 0))) > limit:
                raise UploadTooLarge(f"The PACS's reply is larger than {limit / 1e6:g} MB.")
            self._hold(len(chunk))
            write(chunk)
        if splitter:
            splitter.check_ended()
        return [part.body.getvalue() for part in parts]

    def _bearer(self) -> dict[str, str]:
        """A token file is read at each use, since whatever renews the token rewrites it."""
        settings = self._settings
        token = settings.pacs_token and settings.pacs_token.get_secret_value()
        if settings.pacs_token_file:
            try:
                token = settings.pacs_token_file.read_text("utf-8-sig").strip()
            except (OSError, UnicodeError):
                raise PacsFailed("MACULENS_PACS_TOKEN_FILE cannot be read.") from None
        return {"Authorization": f"Bearer {token}"} if token else {}


def _retry_after(reply: Reply) -> float | None:
    text = reply.headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = (
            int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time()
        )
        return min(max(seconds, 0), LONGEST_WAIT)
    return None
