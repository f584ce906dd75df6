"""Whether the Deep Taylor maps are faithful to the models, and what they cost.

Usage: python benchmarks/explanations.py BUNDLE LABEL_TABLE     (needs the `train` extra)
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
from scipy import ndimage, stats

from maculens import Analyzer
from maculens.bundle.runtime import Runtime, Session
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.datasets.cases import in_split
from maculens.datasets.labels import read_cases
from maculens.imaging.source import Pixels

IMAGES = 30
SHARES = (0, 0.01, 0.03, 0.1)


def removed(pixels: Pixels, order: Scores, share: float) -> Pixels:
    """The highest-ranked pixels replaced by a blur of the pixels that remain."""
    gone = (order > np.quantile(order, 1 - share))[..., None]
    kept = ndimage.gaussian_filter(~gone * 1.0, (12, 12, 0))
    fill = ndimage.gaussian_filter(pixels * ~gone * 1.0, (12, 12, 0)) / (kept + 1e-12)
    return np.where(gone, fill, pixels).astype(np.uint8)


def with_random_weights(graph: Path, rng: np.random.Generator) -> Session:
    model = onnx.load(graph)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype == np.float16:  # the weight matrices
            shuffled = rng.permutation(values.ravel()).reshape(values.shape)
            tensor.CopyFrom(onnx.numpy_helper.from_array(shuffled, tensor.name))
    return Runtime("cpu", 1).open(model.SerializeToString())


def main(folder: Path, table: Path) -> None:
    analyzer = Analyzer(folder, device="cpu", threads=1)
    (bundle,) = analyzer.bundles.values()
    manifest, rng = bundle.manifest, np.random.default_rng(0)
    classes = list(manifest.vocabulary.classes)
    random_network = with_random_weights(folder / "relevance.onnx", rng)
    cases = in_split(read_cases(table, manifest.vocabulary), "val")
    curves: dict[str, list[list[float]]] = {}
    likeness, costs = [], []
    for index in rng.permutation(len(cases)):
        diagnosis = analyzer.analyze(cases[index].image).diagnosis
        if not diagnosis or diagnosis.label in ("normal", "other") or diagnosis.probability < 0.5:
            continue
        target = classes.index(diagnosis.label)
        prepared = cases[index].prepared(manifest.preprocessing)
        pixels = prepared.pixels
        start = time.process_time()
        encoded = bundle.encode(prepared)
        middle = time.process_time()
        heat = bundle.relevance(encoded, diagnosis.label)
        costs.append((time.process_time() - middle) / (middle - start))
        orders = {
            "Most relevant": cv2.resize(heat, pixels.shape[1::-1]),
            "Strongest edges": ndimage.gaussian_gradient_magnitude(pixels.mean(2), 1),
            "Random": rng.random(pixels.shape[:2]),
        }
        for name, order in orders.items():
            changed = (replace(prepared, pixels=removed(pixels, order, s)) for s in SHARES)
            logits = [bundle.plain_logits(bundle.encode(each)) for each in changed]
            curves.setdefault(name, []).append(
                to_probabilities(np.array(logits), manifest)[:, target]
            )
        feed = encoded | {"target": np.eye(len(classes), dtype=np.float32)[[target]]}
        other = random_network.run(feed)["relevance"]
        tops = [values > np.quantile(values, 0.97) for values in (heat, other)]
        likeness.append((stats.pearsonr(heat.ravel(), other.ravel())[0], tops[1][tops[0]].mean()))
        if len(costs) == IMAGES:
            break
    print(f"Mean probability of the diagnosis over {len(costs)} images, with {SHARES} removed:")
    for name, curve in curves.items():
        print(f"  {name}: {np.mean(curve, 0).round(2)}")
    correlation, overlap = np.mean(likeness, 0)
    print(f"With shuffled weights: correlation {correlation:.2f}, top 3% shared {overlap:.0%}")
    print(f"Cost: {np.median(costs):.1f} trunk runs")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
