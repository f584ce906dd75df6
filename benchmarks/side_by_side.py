"""`make bench`: Maculens beside its peers and the papers' networks, as Markdown tables.

Usage: python benchmarks/side_by_side.py FOLDER_OF_JPEGS PYTHON_OF_THE_PEERS
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import overhead
from baselines import RESNET, full_passes_a_second, untrained_bundle
from clients import closed_loop
from maculens.bundle.runtime import usable_cores
from served import MODELS, Server, answered, serve, serve_peer, table

SECONDS, TURNS = 6, 3
CORES = usable_cores()
CLIENTS = 4 * CORES
SETUPS = (
    ("LitServe", CORES),
    ("LitServe, fast queue", CORES),
    ("LitServe", 1),
    ("BentoML", CORES),
    ("BentoML", 1),
)


def workers(files: list[bytes]) -> Iterator[list[str]]:
    """One command, against replicas that were started by hand and are given equal loads."""
    setups = {"One command": [{}]}
    for count in sorted({CORES, max(CORES // 2, 1)} - {1}):
        setups[f"`--workers {count}`"] = [{"MACULENS_WORKERS": str(count)}]
        each = {"MACULENS_WORKERS": "1", "MACULENS_THREADS": str(CORES // count)}
        setups[f"{count} replicas"] = [each] * count
    for name, settings in setups.items():
        with ExitStack() as stack:
            servers = [stack.enter_context(serve(**variables)) for variables in settings]
            yield [name, f"{closed_loop(servers, files, CLIENTS, 2 * SECONDS).rate():.1f}"]


def main(folder: Path, python: Path, scratch: Path) -> None:
    contests = {
        "ResNet-18, ordinary handler": (
            "ordinary",
            untrained_bundle(scratch / "r", "fundus-base", RESNET),
        ),
        "Our weights, ordinary handler": ("ordinary", MODELS / "fundus"),
        "Our pipeline": ("maculens", MODELS / "fundus"),
    }
    with serve() as ours:
        images = answered(folder, ours)

        def rate_of(server: Server, reconnect: bool = False) -> float:
            files = images["fundus"]
            return closed_loop([server], files, CLIENTS, SECONDS, reconnect=reconnect).rate()

        def peers() -> Iterator[list[str]]:
            for title, (handler, bundle) in contests.items():
                tried = []
                for name, count in SETUPS:
                    with serve_peer(name, python, handler, bundle, count) as peer:
                        # BentoML's workers share a socket, and one may take every connection.
                        ways = {False, name == "BentoML" and count > 1}
                        tried.append(max((rate_of(peer, way), way, name, count) for way in ways))
                # A machine's speed drifts, so the best of them and Maculens then take turns.
                _, way, name, count = max(tried)
                with serve_peer(name, python, handler, bundle, count) as peer:
                    turns = [(rate_of(peer, way), rate_of(ours)) for _ in range(TURNS)]
                best, rate = map(median, zip(*turns, strict=True))
                rates = (*(each[0] for each in tried), best, rate)
                yield [title, *(f"{r:.1f}" for r in rates), f"{rate / best:.2f}x"]

        def papers() -> Iterator[list[str]]:
            vgg = full_passes_a_second(untrained_bundle(scratch / "v", "morano-max"), 4 * CORES)
            rate = rate_of(ours)
            yield ["Bare VGG-16 at 720 px", f"{vgg:.2f}", f"{rate:.1f}", f"{rate / vgg:.0f}x"]
            if "oct" not in images:
                return
            deep = full_passes_a_second(untrained_bundle(scratch / "s", "singh"), 1000) / 1000
            rate = closed_loop([ours], images["oct"], CLIENTS, SECONDS, "?passes=1000").rate()
            yield [
                "1000 full passes on a B-scan",
                f"{deep:.2f}",
                f"{rate:.1f}",
                f"{rate / deep:.0f}x",
            ]

        print(f"{CORES} cores, {CLIENTS} clients, {len(images['fundus'])} photographs")
        setups = [f"{name} ({count})" for name, count in SETUPS]
        table(
            ["Requests a second (workers)", *setups, "The best again", "Maculens", "Ratio"], peers()
        )
        table(["Images a second", "The paper", "Maculens, whole requests", "Ratio"], papers())
    table(["Workers and replicas", "Requests a second"], workers(images["fundus"]))
    table(["One request", "Measured"], overhead.measure(images))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
