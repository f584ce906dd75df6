"""A real `maculens serve` on loopback, for the benchmarks to time."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

    def call(self, path: str, body: bytes | None = None, **headers: str) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, named)
        with connection.getresponse() as response:
            reply = response.read()
        connection.close()
        if response.status != 200:
            raise RuntimeError(f"{path}: {response.status} {reply[:300]!r}")
        return reply

    def cpu_seconds(self) -> float:
        """Of all the server's threads. Linux only."""
        lines = self.call("/metrics").decode().splitlines()
        return next(float(x.split()[1]) for x in lines if x.startswith("process_cpu_seconds_total"))


@contextmanager
def serve(**variables: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "maculens", "serve", "--port", str(port)]
    with subprocess.Popen(
        command, env=os.environ | variables, stderr=subprocess.DEVNULL
    ) as process:
        try:
            server = Server(port)
            while process.poll() is None:
                with suppress(ConnectionError):
                    server.call("/health/ready")
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def form(*files: bytes) -> tuple[bytes, str]:
    """A multipart body with a `file` field for each, and its content type."""
    head = b'--maculens\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    body = b"".join(head + file + b"\r\n" for file in files) + b"--maculens--\r\n"
    return body, "multipart/form-data; boundary=maculens"
