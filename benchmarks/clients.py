"""HTTP clients that cost little, since they share the cores with the server that they measure."""

import asyncio
import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

import numpy as np
import uvloop

from served import Server, form

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Tally:
    """The replies that ended inside the measured time."""

    seconds: float
    latencies: dict[int, list[float]] = field(default_factory=dict)

    def add(self, status: int, latency: float) -> None:
        self.latencies.setdefault(status, []).append(latency)

    def rate(self, status: int = 200) -> float:
        return len(self.latencies.get(status, ())) / self.seconds

    def ms(self, percentile: float, status: int = 200) -> float:
        return float(np.percentile(self.latencies[status], percentile)) * 1000

    @property
    def statuses(self) -> Counter[int]:
        return Counter({status: len(times) for status, times in self.latencies.items()})


def request(route: str, file: bytes | None = None) -> bytes:
    if file is None:
        return f"GET {route} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    body, content_type = form(file)
    head = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return f"POST {route} HTTP/1.1\r\n{head}\r\n\r\n".encode() + body


@cache
def _file_of(message: bytes) -> int:
    """The kernel sends a file without copying it, which leaves the server more of the cores."""
    os.write(file := os.memfd_create("request"), message)
    return file


async def exchange(connection: Connection, message: bytes) -> tuple[int, float]:
    """The reply's status, and the seconds until its last byte. It closes as the reply asks."""
    (reader, writer), start, sent = connection, time.perf_counter(), 0
    if not writer.transport.get_write_buffer_size():  # the end of a refused upload may be waiting
        with suppress(BlockingIOError):
            socket = writer.get_extra_info("socket").fileno()
            sent = os.sendfile(socket, _file_of(message), 0, len(message))
    writer.write(memoryview(message)[sent:])
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.findall(rb"(?i)content-length: *(\d+)", head)[0]))
    if b"connection: close" in head.lower():
        writer.close()
    return int(head[9:12]), time.perf_counter() - start


def closed_loop(
    servers: list[Server],
    files: list[bytes],
    clients: int,
    seconds: float,
    query: str = "",
    *,
    reconnect: bool = False,
) -> Tally:
    """Each client sends its next file when the last is answered. Any refusal is an error."""
    messages = cycle([request(servers[0].route + query, file) for file in files])
    tally = Tally(seconds)

    async def client(port: int, start: float) -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < start + seconds:
            status, latency = await exchange(connection, next(messages))
            if status != 200:
                raise RuntimeError(f"A request was answered with {status}")
            if start < time.perf_counter() <= start + seconds:
                tally.add(status, latency)
            if reconnect or connection[1].is_closing():
                connection[1].close()
                connection = await asyncio.open_connection("127.0.0.1", port)
        connection[1].close()

    async def run() -> None:
        start = time.perf_counter() + max(seconds / 5, 0.5)  # after a warm-up
        ports = cycle(server.port for server in servers)
        await asyncio.gather(*(client(next(ports), start) for _ in range(clients)))

    uvloop.run(run())
    return tally
