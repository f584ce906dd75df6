"""API keys, in `X-API-Key` or as a bearer token."""

import hmac
from typing import Annotated

from fastapi import Request, Security
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer

from maculens.errors import Unauthorized


async def require_key(
    request: Request,
    header: Annotated[str | None, Security(APIKeyHeader(name="X-API-Key", auto_error=False))],
    bearer: Annotated[HTTPAuthorizationCredentials | None, Security(HTTPBearer(auto_error=False))],
) -> None:
    keys = request.app.state.service.settings.keys
    # Starlette reads a header's bytes as Latin-1.
    offered = [text.encode("latin-1") for text in (header, bearer and bearer.credentials) if text]
    if keys and not any(hmac.compare_digest(k.encode(), o) for k in keys for o in offered):
        raise Unauthorized("Send a valid key in X-API-Key, or as a bearer token.")
