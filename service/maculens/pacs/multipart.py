"""Multipart bodies, split in memory as they arrive.

Starlette's form parser spools large files to disk, and does not read multipart/related.
"""

import io
from dataclasses import dataclass, field
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser

from maculens.errors import MalformedUpload, UploadTooLarge

MAX_PARTS = 512
_MALFORMED = "The body is not the multipart message that it declares."


@dataclass
class Part:
    head: bytearray = field(default_factory=bytearray)
    body: io.BytesIO = field(default_factory=io.BytesIO)

    def names(self) -> tuple[str, str | None]:
        """The field's and the file's, from its Content-Disposition."""
        headers = HeaderParser().parsestr(self.head.decode(errors="replace"))
        given = dict(reversed(headers.get_params([], "content-disposition")))
        field, file = (
            collapse_rfc2231_value(value) if isinstance(value, tuple) else value
            for value in map(given.get, ("name", "filename"))
        )
        return field or "", file


def splitter_for(content_type: str) -> "Splitter | None":
    """None for a body that is not multipart."""
    message = Message()
    message["content-type"] = content_type
    return (
        Splitter(message.get_boundary()) if message.get_content_maintype() == "multipart" else None
    )


class Splitter:
    def __init__(self, boundary: str | None) -> None:
        if not boundary:
            raise MalformedUpload(
                "The multipart Content-Type has no boundary. Let the client set it."
            )
        # The callbacks close over these, not over self: a cycle would keep a gigabyte alive.
        parts: list[Part] = []
        ended: list[bool] = []
        self.parts, self._ended = parts, ended

        def begin_part() -> None:
            if len(parts) == MAX_PARTS:
                raise UploadTooLarge(f"The upload has more than {MAX_PARTS} parts. Split it.")
            parts.append(Part())

        def add_name(data: bytes, start: int, end: int) -> None:
            parts[-1].head += data[start:end]

        def add_value(data: bytes, start: int, end: int) -> None:
            line = parts[-1].head.rpartition(b"\n")[2]
            parts[-1].head += (b"" if b":" in line else b": ") + data[start:end]

        def add_data(data: bytes, start: int, end: int) -> None:
            parts[-1].body.write(memoryview(data)[start:end])

        try:
            self._parser = MultipartParser(
                boundary.encode("latin-1", "replace"),
                {
                    "on_part_begin": begin_part,
                    "on_header_field": add_name,
                    "on_header_value": add_value,
                    "on_header_end": lambda: parts[-1].head.extend(b"\n"),
                    "on_part_data": add_data,
                    "on_end": lambda: ended.append(True),
                },
            )
        except FormParserError:
            raise MalformedUpload(_MALFORMED) from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise MalformedUpload(_MALFORMED) from None

    def check_ended(self) -> None:
        if not self._ended:
            raise MalformedUpload("The multipart body is empty or truncated. Send it again.")
