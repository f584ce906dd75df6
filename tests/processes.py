"""Real servers, started for a test and stopped after it."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def listening(command, port, *, cwd=None, **variables):
    def is_up():
        assert process.poll() is None, f"{command[0]} stopped"
        return is_listening(port)

    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=os.environ | variables) as process:
        try:
            eventually(is_up)
            yield process
        finally:
            process.kill()


@contextmanager
def serving(port, *arguments, **options):
    command = [sys.executable, "-m", "maculens", "serve", "--port", port, *arguments]
    with listening(command, port, **options) as process:
        yield process
    eventually(lambda: not is_listening(port))  # the workers outlive a killed parent for a moment
