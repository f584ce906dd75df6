"""Request bodies, held in memory and counted as they arrive."""

import asyncio
import io
from collections import deque
from dataclasses import dataclass
from email.message import Message

from starlette.requests import ClientDisconnect, Request

from maculens.api.admission import Ticket
from maculens.api.multipart import parse_content_type, split_parts
from maculens.errors import EmptyUpload, MalformedUpload, SlowUpload, UploadTooLarge

STALL_SECONDS = 30


@dataclass(frozen=True)
class Upload:
    """A body as it arrived. Its methods copy megabytes, so a worker calls them."""

    chunks: deque[bytes]
    content_type: Message

    def files(self) -> list[bytes]:
        """The multipart fields named `file`, or else the whole body."""
        if self.content_type.get_content_type() != "multipart/form-data":
            body = io.BytesIO()
            while self.chunks:
                body.write(self.chunks.popleft())
            return [body.getvalue()]
        parts = split_parts(self.chunks, self.content_type)
        if files := [part.body.getvalue() for part in parts if part.field_name == "file"]:
            return files
        raise EmptyUpload("The form has no field named 'file'. Send the image in it.")

    def file(self) -> bytes:
        first, *others = self.files()
        if others:
            raise MalformedUpload("The form has several fields named 'file'. Send one at a time.")
        return first


async def receive(request: Request, limit: int, ticket: Ticket) -> Upload:
    def check(size: int) -> None:
        if size > limit:
            raise UploadTooLarge(f"The upload is over {limit / 1e6:g} MB. Send a smaller file.")

    check(int(request.headers.get("content-length", 0)))
    chunks: deque[bytes] = deque()
    try:
        async with asyncio.timeout(STALL_SECONDS) as stall:
            async for chunk in request.stream():
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                check(ticket.size + len(chunk))
                ticket.hold(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        raise SlowUpload(f"No data arrived for {STALL_SECONDS} seconds. Send it again.") from None
    except ClientDisconnect:
        raise MalformedUpload("The connection closed before the upload ended.") from None
    return Upload(chunks, parse_content_type(request.headers.get("content-type", "")))
