"""Request bodies, held in memory and counted as they arrive."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from maculens.api.admission import Ticket
from maculens.errors import EmptyUpload, InvalidOption, MalformedUpload, SlowUpload
from maculens.imaging.decoding import SIGNATURE_BYTES, may_be_volume
from maculens.imaging.source import Limits
from maculens.pacs.multipart import Part, splitter_for

SLOWEST = 10_000  # bytes a second, on average
LONGEST_FIELD = 256
_FORM_OVERHEAD = 65_536  # room for boundaries and small fields before the file begins


class Upload(NamedTuple):
    data: bytes
    field: str = "file"
    name: str | None = None


class Form(NamedTuple):
    files: list[Upload]
    fields: dict[str, str]


def form_of(
    request: Request, parts: list[Part], files: Collection[str], fields: Collection[str]
) -> Form:
    """Nothing that was sent is passed over: what has no meaning here is refused."""
    if "form-data" not in request.headers.get("content-type", "").lower():
        return Form([Upload(part.body.getvalue()) for part in parts], {})
    form, strays = Form([], {}), []
    for part in parts:
        (field, name), data = part.names(), part.body.getvalue()
        if name == "" and not data:  # a browser's file input, left empty
            continue
        if field in files:
            form.files.append(Upload(data, field, name))
        elif field not in fields:
            strays.append(name is not None or len(data) > LONGEST_FIELD)
        elif field in form.fields or len(data) > LONGEST_FIELD:
            raise InvalidOption(f"{field}: give it once, in at most {LONGEST_FIELD} bytes")
        elif text := data.decode(errors="replace").strip():
            form.fields[field] = text
    named = " or ".join(map(repr, files))
    if not form.files:
        raise EmptyUpload(f"The upload holds no file. In a form, send it in the field {named}.")
    if any(strays):
        raise MalformedUpload(f"The form has a file in another field than {named}. Rename it.")
    if strays:
        raise InvalidOption(f"The form has a field that is none of {', '.join([*files, *fields])}.")
    return form


async def receive_parts(
    request: Request, limits: Limits, ticket: Ticket, patience: float, *, many: bool
) -> list[Part]:
    """A multipart body's parts, or else the whole body."""
    splitter = splitter_for(request.headers.get("content-type", ""))
    parts = splitter.parts if splitter else [Part()]
    write = splitter.write if splitter else parts[0].body.write
    declared = int(request.headers.get("content-length", 0))
    limits.check_bytes(declared, volume=True)
    try:
        clock = asyncio.get_running_loop().time
        started = clock()
        async with asyncio.timeout(patience) as stall:
            async for chunk in request.stream():
                ticket.hold(len(chunk))
                stall.reschedule(min(clock(), started + ticket.size / SLOWEST) + patience)
                write(chunk)
                # Only its first bytes tell whether a file may have a volume's larger limit.
                if (size := max(declared, ticket.size)) > limits.image_bytes:
                    early = ticket.size < min(size, _FORM_OVERHEAD)
                    limits.check_bytes(
                        size, volume=many or early or any(map(_may_be_volume, parts))
                    )
    except TimeoutError:
        raise SlowUpload("The upload stalled, or came too slowly. Send it again.") from None
    except ClientDisconnect:
        raise MalformedUpload("The connection closed before the upload ended.") from None
    if splitter:
        splitter.check_ended()
    if not parts:
        raise EmptyUpload("The upload holds no file.")
    return parts


def _may_be_volume(part: Part) -> bool:
    with part.body.getbuffer() as written:
        return may_be_volume(bytes(written[:SIGNATURE_BYTES]))
