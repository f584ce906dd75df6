"""CPU time of a whole request, against the floor: a bare scaled decode plus one trunk run.

Usage: python benchmarks/overhead.py FOLDER_OF_JPEGS
"""

import io
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from served import Server, form, serve

ROUNDS = 5
REQUESTS = 40  # in a round at least, since the kernel counts CPU time in steps of 10 ms
MODELS = Path(__file__).parents[1] / "models"


def floor_ms(modality: str, files: list[bytes]) -> float:
    steps = json.loads((MODELS / modality / "manifest.json").read_text())["preprocessing"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    trunk = onnxruntime.InferenceSession(MODELS / modality / "trunk.onnx", options)
    feed = {
        "pixels": np.full((1, steps["height"], steps["width"], len(steps["mode"])), 99, np.uint8)
    }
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


def main(folder: Path) -> None:
    print("| Threads | Modality | Images | Floor, ms | Request, ms | Over the floor, ms |")
    print("|---|---|---|---|---|---|")
    for threads in ("1", ""):
        with serve(MACULENS_THREADS=threads, MACULENS_DEVICE="cpu") as server:
            by_modality: dict[str, list[bytes]] = {}
            for path in sorted(folder.glob("*.jp*g")):
                result = json.loads(server.call("/v1/analyze", path.read_bytes()))
                if result["status"] == "ok":  # a refusal skips the passes and the maps
                    by_modality.setdefault(result["modality"], []).append(path.read_bytes())
            for modality, distinct in by_modality.items():
                files = distinct * -(-REQUESTS // len(distinct))
                rounds = [
                    (floor_ms(modality, files), request_ms(server, files)) for _ in range(ROUNDS)
                ]
                floor, request = map(statistics.median, zip(*rounds, strict=True))
                figures = f"{floor:.1f} | {request:.1f} | {request - floor:.1f}"
                print(f"| {threads or 'all'} | {modality} | {len(distinct)} | {figures} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
