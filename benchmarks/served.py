"""Real servers on loopback, for the benchmarks to time. Linux only."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PEERS = Path(__file__).parent / "peers"
MODELS = Path(__file__).parents[1] / "models"


@dataclass
class Server:
    port: int
    process: psutil.Process
    route: str
    ready_after: float = 0

    def call(self, path: str, body: bytes | None = None, **headers: str) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, named)
        with connection.getresponse() as response:
            reply = response.read()
        connection.close()
        if response.status != 200:
            raise RuntimeError(f"{path}: {response.status} {reply[:300]!r}")
        return reply

    def cpu_seconds(self) -> float:
        """From each process's own clock, since /proc counts in steps of 10 ms."""
        return sum(time.clock_gettime(~each.pid << 3 | 2) for each in self._processes())

    def megabytes(self, field: str = "VmRSS") -> float:
        """The largest worker's resident memory now, or with VmHWM at its highest."""
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in self._processes())
        return max(int(status.split(f"{field}:")[1].split()[0]) for status in statuses) * 1024 / 1e6

    def _processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextmanager
def started(
    command: Callable[[str], list[str]], probe: str, route: str, variables: dict[str, str]
) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    begun = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command(str(port)),
            env=os.environ | variables,
            cwd=PEERS,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            server = Server(port, psutil.Process(process.pid), route)
            while not server.ready_after:
                if process.poll() is not None or time.perf_counter() - begun > 120:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read()[-3000:]}")
                time.sleep(0.02)
                with suppress(ConnectionError, RuntimeError):
                    server.call(probe)
                    server.ready_after = time.perf_counter() - begun
            yield server
        finally:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serve(*prefix: str, **variables: str) -> Iterator[Server]:
    """Maculens with every worker up, under a command such as taskset if one is given."""
    command = [*prefix, sys.executable, "-m", "maculens", "serve", "--port"]
    with started(lambda port: [*command, port], "/health/ready", "/v1/analyze", variables) as up:
        # The first to be ready answers the probe. The rest are ready when they stop working.
        before = 0.0
        while (used := up.cpu_seconds()) - before > 0.02:
            before = used
            time.sleep(0.2)
        yield up


def serve_peer(
    name: str, python: Path, handler: str, bundle: Path, workers: int, device: str = "cpu"
) -> AbstractContextManager[Server]:
    variables = {
        "PEER_HANDLER": handler,
        "PEER_BUNDLE": str(bundle.absolute()),
        "PEER_WORKERS": str(workers),
        "PEER_DEVICE": device,
        "PEER_FAST_QUEUE": str(int("fast queue" in name)),
        "BENTOML_DO_NOT_TRACK": "true",
    }
    bentoml = ["-m", "bentoml", "serve", "with_bentoml:Retina", "--host", "127.0.0.1", "--port"]
    arguments, probe = (
        (bentoml, "/readyz") if name == "BentoML" else (["with_litserve.py"], "/health")
    )
    return started(
        lambda port: [str(python.absolute()), *arguments, port], probe, "/analyze", variables
    )


def form(*files: bytes) -> tuple[bytes, str]:
    """A multipart body with a `file` field for each, and its content type."""
    head = 'Content-Disposition: form-data; name="file"; filename="eye.jpg"'
    return _multipart("form-data", f"{head}\r\nContent-Type: image/jpeg", files)


def related(*files: bytes) -> tuple[bytes, str]:
    """The same for STOW-RS."""
    return _multipart('related; type="application/dicom"', "Content-Type: application/dicom", files)


def _multipart(kind: str, headers: str, files: Iterable[bytes]) -> tuple[bytes, str]:
    head = f"--maculens\r\n{headers}\r\n\r\n".encode()
    body = b"".join(head + file + b"\r\n" for file in files) + b"--maculens--\r\n"
    return body, f"multipart/{kind}; boundary=maculens"


def answered(folder: Path, server: Server) -> dict[str, list[bytes]]:
    """A folder's JPEGs by modality, without those that are refused, which is quicker."""
    found: dict[str, list[bytes]] = {}
    for path in sorted(folder.glob("*.jp*g")):
        result = json.loads(server.call("/v1/analyze", path.read_bytes()))
        if result["status"] == "ok":
            found.setdefault(result["modality"], []).append(path.read_bytes())
    if "fundus" not in found:
        sys.exit(f"{folder} holds no JPEG of a gradable fundus photograph.")
    return found


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    columns = list(header)
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
