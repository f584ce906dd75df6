"""One request's cost: CPU time over the floor, latency by cores, start-up and memory at rest."""

import io
import json
import os
import statistics
import time
from collections.abc import Iterator

import numpy as np
import onnxruntime
from PIL import Image

from clients import closed_loop
from served import MODELS, Server, form, serve

ROUNDS = 5
REQUESTS = 50  # in a round, at least
Row = tuple[str, str]


def floor_ms(modality: str, files: list[bytes]) -> float:
    """A bare scaled decode plus one trunk run."""
    steps = json.loads((MODELS / modality / "manifest.json").read_text())["preprocessing"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    trunk = onnxruntime.InferenceSession(MODELS / modality / "trunk.onnx", options)
    shape = (1, steps["height"], steps["width"], len(steps["mode"]))
    feed = {"pixels": np.full(shape, 99, np.uint8)}
    for _ in range(3):
        trunk.run(None, feed)
    start = time.process_time()
    for data in files:
        image = Image.open(io.BytesIO(data))
        image.draft(None, (steps["width"], steps["height"]))
        image.load()
        trunk.run(None, feed)
    return (time.process_time() - start) * 1000 / len(files)


def request_ms(server: Server, files: list[bytes]) -> float:
    start = server.cpu_seconds()
    for body, content_type in map(form, files):
        server.call("/v1/analyze?passes=100&maps=raw", body, content_type=content_type)
    return (server.cpu_seconds() - start) * 1000 / len(files)


def measure(images: dict[str, list[bytes]]) -> Iterator[Row]:
    one_core = ("taskset", "-c", str(max(os.sched_getaffinity(0))))
    with serve() as every, serve(*one_core) as one:
        yield "Ready after start", f"{every.ready_after:.1f} s"
        yield "Resident memory at rest", f"{every.megabytes():.0f} MB"
        for modality, distinct in images.items():
            files = distinct * -(-REQUESTS // len(distinct))
            rounds = [
                (floor_ms(modality, files), request_ms(one, files), request_ms(every, files))
                for _ in range(ROUNDS)
            ]
            floor, alone, shared = map(statistics.median, zip(*rounds, strict=True))
            yield (
                f"CPU time over the floor of {floor:.1f} ms, {modality}",
                f"{shared - floor:.1f} ms; {alone - floor:.1f} ms on one core",
            )
        fast, slow = (closed_loop([s], images["fundus"], 1, 5).ms(50) for s in (every, one))
        yield (
            "One client's median latency, all cores against one",
            f"{fast:.1f} against {slow:.1f} ms: {fast / slow:.2f}x",
        )
