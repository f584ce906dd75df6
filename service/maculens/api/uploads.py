"""Request bodies, held in memory and counted as they arrive."""

import asyncio
from email.message import Message

from starlette.requests import ClientDisconnect, Request

from maculens.api.admission import Ticket
from maculens.api.multipart import Part, Splitter
from maculens.errors import EmptyUpload, MalformedUpload, SlowUpload
from maculens.imaging.decoding import SIGNATURE_BYTES, may_be_volume
from maculens.imaging.source import Limits

STALL_SECONDS = 30
_FORM_OVERHEAD = 65_536  # room for boundaries and small fields before the file begins


async def receive_files(
    request: Request, limits: Limits, ticket: Ticket, *, many: bool
) -> list[bytes]:
    """A form's fields named `file`, a multipart/related body's parts, or else the whole body."""
    content_type = Message()
    content_type["content-type"] = request.headers.get("content-type", "")
    multipart = content_type.get_content_maintype() == "multipart"
    splitter = Splitter(content_type.get_boundary()) if multipart else None
    parts = splitter.parts if splitter else [Part()]
    write = splitter.write if splitter else parts[0].body.write
    declared = int(request.headers.get("content-length", 0))
    limits.check_bytes(declared, volume=True)
    try:
        async with asyncio.timeout(STALL_SECONDS) as stall:
            async for chunk in request.stream():
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                ticket.hold(len(chunk))
                write(chunk)
                # Only its first bytes tell whether a file may have a volume's larger limit.
                if (size := max(declared, ticket.size)) > limits.image_bytes:
                    early = ticket.size < min(size, _FORM_OVERHEAD)
                    limits.check_bytes(
                        size, volume=many or early or any(map(_may_be_volume, parts))
                    )
    except TimeoutError:
        raise SlowUpload(f"No data arrived for {STALL_SECONDS} seconds. Send it again.") from None
    except ClientDisconnect:
        raise MalformedUpload("The connection closed before the upload ended.") from None
    if splitter:
        splitter.check_ended()
    if content_type.get_content_subtype() == "form-data":
        parts = [part for part in parts if part.field_name == "file"]
    if not parts:
        raise EmptyUpload("The upload holds no file. In a form, send it in the field 'file'.")
    if len(parts) > 1 and not many:
        raise MalformedUpload("The upload holds several files. Send them to /v1/analyze/batch.")
    return [part.body.getvalue() for part in parts]


def _may_be_volume(part: Part) -> bool:
    with part.body.getbuffer() as written:
        return may_be_volume(bytes(written[:SIGNATURE_BYTES]))
