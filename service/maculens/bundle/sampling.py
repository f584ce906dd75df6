"""Monte Carlo dropout with explicit, seeded masks.

onnxruntime deletes Dropout nodes when it optimises a graph, so the masks are inputs instead.
"""

import math

import numpy as np
from numpy.typing import NDArray

from maculens.bundle.manifest import Manifest, Sampling
from maculens.bundle.runtime import Tensors

Scores = NDArray[np.floating]


def dropout_masks(sampling: Sampling, start: int, count: int) -> Tensors:
    """The masks of passes `start` onwards. A pass has the same mask however many are drawn."""
    masks = {}
    for index, layer in enumerate(sampling.dropout):
        size = math.prod(layer.shape)
        # numpy keeps a bit generator's raw stream stable between releases, but not Generator's.
        bits = (
            np.random.PCG64([sampling.seed, index]).advance(start * size).random_raw(count * size)
        )
        kept = bits.reshape(count, *layer.shape) >= int(layer.rate * 2**64)
        masks[layer.input] = kept * np.float32(1 / (1 - layer.rate))
    return masks


def sigmoid(logits: Scores) -> Scores:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def to_probabilities(logits: Scores, manifest: Manifest) -> Scores:
    """Calibrated probabilities of logits whose last axis is the findings."""
    thresholds = [manifest.thresholds[name] for name in manifest.vocabulary.findings]
    scaled = logits * np.array([t.scale for t in thresholds]) + [t.bias for t in thresholds]
    probabilities = sigmoid(scaled)
    if manifest.vocabulary.exclusive:
        classes = scaled[..., : len(manifest.vocabulary.classes)]
        odds = np.exp(classes - classes.max(-1, keepdims=True))
        probabilities[..., : classes.shape[-1]] = odds / odds.sum(-1, keepdims=True)
    return probabilities
