"""One client's latency for each kind of request.

Usage: python benchmarks/inputs.py FUNDUS_JPEG B_SCAN
With MACULENS_PACS_URL set it also times studies, and stores test objects in that PACS.
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import repeat, timeit

import imagecodecs
import numpy as np
from PIL import Image, ImageOps
from pydicom import uid

import studies
from maculens import Analyzer
from served import Server, form, related, serve, table
from studies import dicom

Request = tuple[str, str, bytes, dict[str, str]]


def requests(jpeg: bytes, b_scan: bytes) -> Iterator[Request]:
    photograph = Image.open(io.BytesIO(jpeg))
    rgb = np.asarray(photograph)
    scan = np.asarray(Image.open(io.BytesIO(b_scan)).convert("L").resize((512, 1024)))
    wrapped = studies.wrapped(jpeg)
    j2k = imagecodecs.jpeg2k_encode(rgb, codecformat="j2k")
    files = {
        f"JPEG, {photograph.width}x{photograph.height}": jpeg,
        "JPEG, 640 px": imagecodecs.jpeg_encode(
            np.asarray(ImageOps.contain(photograph, (640, 640)))
        ),
        "JPEG, 7000 px": imagecodecs.jpeg_encode(
            np.asarray(ImageOps.contain(photograph, (7000, 7000)))
        ),
        "PNG": imagecodecs.png_encode(rgb, 1),
        "DICOM, JPEG baseline": wrapped,
        "DICOM, uncompressed": dicom(rgb),
        "DICOM, JPEG-LS": dicom(rgb, uid.JPEGLSLossless, imagecodecs.jpegls_encode(rgb), "RGB"),
        "DICOM, lossless JPEG 2000": dicom(rgb, uid.JPEG2000Lossless, j2k, "YBR_RCT"),
        "B-scan": b_scan,
        "Volume, 19x1024x512": dicom(np.stack([scan] * 19)),
        "Volume, 128x1024x512": dicom(np.stack([scan] * 128)),
    }
    for name, data in files.items():
        yield name, "/v1/analyze", bytes(data), {}
    yield "B-scan, `passes=1000`", "/v1/analyze?passes=1000", b_scan, {}
    for query in ("passes=1000", "maps=overlay", "explain=true"):
        yield f"JPEG, `{query}`", f"/v1/analyze?{query}", jpeg, {}
    for accept in ("application/dicom", "application/fhir+json"):
        yield f"DICOM JPEG to `{accept}`", "/v1/analyze", wrapped, {"accept": accept}
    body, content_type = form(*[jpeg] * 16)
    yield "Batch of 16 JPEGs", "/v1/analyze/batch", body, {"content_type": content_type}
    uid_of_study, visit = studies.visit([jpeg] * 4)
    body, content_type = form(*visit)
    for name, accept in (("", "application/json"), (", as a PDF", "application/pdf")):
        headers = {"content_type": content_type, "accept": accept}
        yield f"Visit of 4 photographs{name}", "/v1/analyze/study", body, headers
    if os.environ.get("MACULENS_PACS_URL"):
        studies.store(visit)
        yield "The same pulled", f"/v1/studies/{uid_of_study}/analyze", b"", {}
        body, content_type = related(*visit)
        headers = {"content_type": content_type}
        yield "The same pushed, results stored", "/dicom-web/studies", body, headers


def without_a_server(photograph: Path) -> Iterator[tuple[str, float]]:
    for count in (1, 200):
        with tempfile.TemporaryDirectory() as folder:
            for index in range(count):
                Path(folder, f"{index}.jpg").symlink_to(photograph.resolve())
            command = [sys.executable, "-m", "maculens", "analyze", folder]
            run = partial(subprocess.run, command, check=True, capture_output=True)
            yield f"`maculens analyze` on {count}, with its start", timeit(run, number=1)
    analyze = partial(Analyzer().analyze, photograph)
    yield "`Analyzer.analyze`, JPEG", statistics.median(repeat(analyze, number=1, repeat=12))


def extras(server: Server, jpeg: bytes) -> Iterator[tuple[str, str]]:
    """Each is timed in turn with what it is compared to, since a machine's speed drifts."""
    png = imagecodecs.png_encode(np.asarray(Image.open(io.BytesIO(jpeg))), 1)
    post, wrapped = partial(server.call, "/v1/analyze"), studies.wrapped(jpeg)
    plain = partial(post, jpeg)
    pairs = {
        "A DICOM report": (
            partial(post, wrapped, accept="application/dicom"),
            partial(post, wrapped),
        ),
        "An explanation": (partial(server.call, "/v1/analyze?explain=true", jpeg), plain),
        "A PNG, beyond its bare decode": (partial(post, png), partial(imagecodecs.png_decode, png)),
    }
    for name, pair in pairs.items():
        times = np.array([[timeit(call, number=1) for call in (*pair, plain)] for _ in range(30)])
        more, less, unit = np.median(times, axis=0) * 1000
        yield name, f"{more - less:.0f} ms, or {(more - less) / unit:.2f} of {unit:.0f} ms"


def main(photograph: Path, b_scan: Path) -> None:
    print("| Request | MB | Median, ms |\n|---|---|---|")
    with serve() as server:
        for name, path, body, headers in requests(photograph.read_bytes(), b_scan.read_bytes()):
            times: list[float] = []
            while len(times) < 3 or (len(times) < 12 and sum(times) < 3):
                start = time.perf_counter()
                reply = server.call(path, body, **headers)
                times.append(time.perf_counter() - start)
            if b'"status":"un' in reply:
                raise RuntimeError(f"{name} was refused, which is quicker than an answer")
            print(f"| {name} | {len(body) / 1e6:.1f} | {statistics.median(times[1:]) * 1000:.0f} |")
        added = [*extras(server, photograph.read_bytes())]
    for name, seconds in without_a_server(photograph):
        print(f"| {name} | | {seconds * 1000:.0f} |")
    table(["What it adds", "Against one JPEG request"], added)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
