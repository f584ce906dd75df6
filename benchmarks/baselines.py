"""The other networks that Maculens is timed against. Speed does not depend on their weights."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from maculens.bundle.folders import write_manifest
from maculens.bundle.manifest import Manifest
from maculens.bundle.runtime import Runtime, usable_cores
from maculens.bundle.sampling import dropout_masks
from maculens_training.export.bundle import export_graphs
from maculens_training.model.network import Network
from maculens_training.recipes.schema import read_recipe

RESNET = ['network = {trunk = "resnet18", stages = [3], local_contrast = false}']


def untrained_bundle(folder: Path, recipe: str, changes: list[str] | None = None) -> Path:
    folder.mkdir()
    network = Network(read_recipe(recipe, changes or []))
    write_manifest(folder, export_graphs(network, None, folder, explain=False))
    return folder


def full_passes_a_second(folder: Path, passes: int) -> float:
    """Each pass runs the whole network, and each core takes its share of them."""
    manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
    steps, sampling, runtime = manifest.preprocessing, manifest.sampling, Runtime("cpu")
    trunk, head = (runtime.open((folder / n).read_bytes()) for n in ("trunk.onnx", "head.onnx"))
    count = sampling.chunk if sampling.dropout else 1
    shape = (1, steps.height, steps.width, len(steps.mode))
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    def run(start: int) -> None:
        for _ in range(count):
            encoded = trunk.run({"pixels": pixels})
        head.run(encoded | dropout_masks(sampling, start, count))

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(run, range(usable_cores())))
        start = time.perf_counter()
        done = len(list(pool.map(run, range(0, passes, count)))) * count
    return done / (time.perf_counter() - start)
