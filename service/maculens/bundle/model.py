"""A model bundle, opened, checked and ready to run."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from maculens.bundle.manifest import Manifest
from maculens.bundle.runtime import Runtime, Session, Tensors
from maculens.bundle.sampling import Scores, dropout_masks, sigmoid
from maculens.errors import BundleError, DeviceError, describe
from maculens.imaging.preparation import Prepared

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Samples:
    """What a bundle says of one picture, before any threshold."""

    gate_scores: Scores
    logits: Scores
    """Passes by findings."""
    maps: dict[str, Scores]
    """Each cell's probability, from its mean logit over the calibrated passes."""


class Bundle:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self._folder, self._runtime = folder, runtime
        self._explaining = threading.Lock()
        with _opening(folder):
            text = (folder / MANIFEST).read_bytes()
            self.manifest = Manifest.model_validate_json(text)
            # The manifest holds the thresholds and the graphs' checksums, so this covers both.
            self.sha256 = hashlib.sha256(text).hexdigest()
            graphs = {n: _verified(folder / n, c) for n, c in self.manifest.checksums.items()}
            self.explains = graphs.pop("relevance.onnx", None) is not None
            self._trunk, self.device = runtime.open_trunk(graphs.pop("trunk.onnx"))
            # The gate is too small to be worth a trip to a GPU.
            self._sessions = {n: runtime.open(g, cpu=n == "gate.onnx") for n, g in graphs.items()}
            self._warm_up()

    def encode(self, prepared: Prepared) -> Tensors:
        """Run the trunk. The gate and the head take what they need from the result."""
        tensors: Tensors = {"pixels": prepared.pixels[None], "fineness": prepared.fineness}
        return tensors | self._trunk(tensors)

    def gate_scores(self, encoded: Tensors) -> Scores:
        if not self.manifest.gate:
            return np.zeros(0)
        return _finite(self._sessions["gate.onnx"].run(encoded)["scores"].reshape(-1))

    def sample(self, encoded: Tensors, passes: int = 0) -> Samples:
        """Run the head for the calibrated passes, and on to `passes` if that is more."""
        sampling = self.manifest.sampling
        total = max(passes, sampling.passes) if sampling.dropout else 1
        starts = [
            *range(0, sampling.passes, sampling.chunk),
            *range(sampling.passes, total, sampling.chunk),
        ]
        logits, maps = [], np.zeros(1, np.float32)
        for start, end in zip(starts, [*starts[1:], total], strict=True):
            usual = start == 0 and end == sampling.passes
            masks = self._usual_masks if usual else dropout_masks(sampling, start, end - start)
            outputs = self._run_head(encoded | masks)
            logits.append(outputs["logits"])
            if self.manifest.maps and end <= sampling.passes:
                maps = maps + outputs["maps"] * ((end - start) / sampling.passes)
        named = dict(zip(self.manifest.maps, sigmoid(maps), strict=bool(self.manifest.maps)))
        return Samples(self.gate_scores(encoded), np.concatenate(logits), named)

    def plain_logits(self, encoded: Tensors) -> Scores:
        """One pass with dropout off, to compare the sampled ones with."""
        masks = {
            d.input: np.ones((1, *d.shape), np.float32) for d in self.manifest.sampling.dropout
        }
        logits: Scores = self._run_head(encoded | masks)["logits"][0]
        return logits

    def relevance(self, encoded: Tensors, label: str) -> Scores:
        """The share of each part of the input in raising that class."""
        target = np.array(
            [[name == label for name in self.manifest.vocabulary.classes]], np.float32
        )
        with self._explaining:  # one at a time: it uses every core, and keeps every activation
            heat = self._relevance.run(encoded | {"target": target})["relevance"]
        return _finite(heat)

    @cached_property
    def _usual_masks(self) -> Tensors:
        return dropout_masks(self.manifest.sampling, 0, self.manifest.sampling.passes)

    @cached_property
    def _relevance(self) -> Session:
        """Opened on first use, so that it costs a service that never explains nothing."""
        graph = _verified(
            self._folder / "relevance.onnx", self.manifest.checksums["relevance.onnx"]
        )
        return self._runtime.open(graph, threads=self._runtime.widest)

    def _run_head(self, tensors: Tensors) -> Tensors:
        outputs = self._sessions["head.onnx"].run(tensors)
        _finite(outputs["logits"])
        return outputs

    def _warm_up(self) -> None:
        steps, sampling = self.manifest.preprocessing, self.manifest.sampling
        shape = (steps.height, steps.width, len(steps.mode))
        noise = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        encoded = self.encode(Prepared(noise, (0, 0, steps.width, steps.height)))
        if len(self.gate_scores(encoded)) != len(self.manifest.gate):
            raise BundleError("gate.onnx does not give one score for each check")
        count = min(sampling.passes, 4)
        outputs = self._run_head(encoded | dropout_masks(sampling, 0, count))
        if outputs["logits"].shape != (count, len(self.manifest.vocabulary.findings)):
            raise BundleError("head.onnx does not give one logit for each pass and finding")
        if len(outputs.get("maps", ())) != len(self.manifest.maps):
            raise BundleError("head.onnx does not give the maps that the manifest names")
        if sampling.dropout and np.ptp(outputs["logits"], axis=0).max() < 1e-5:
            raise BundleError("it declares dropout, but its passes do not differ")


def read_manifest(folder: Path, *, verified: bool = True) -> Manifest:
    """Without opening its graphs. If `verified`, it is checked against them."""
    with _opening(folder):
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        for name, checksum in manifest.checksums.items() if verified else ():
            _verified(folder / name, checksum)
        return manifest


@contextmanager
def _opening(folder: Path) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        reason = describe(error.errors()) if isinstance(error, ValidationError) else error
        raise BundleError(f"The bundle {folder} cannot be served: {reason}") from error


def _verified(path: Path, checksum: str) -> bytes:
    graph = path.read_bytes()
    if hashlib.sha256(graph).hexdigest() != checksum:
        raise BundleError(f"{path.name} does not match its checksum")
    return graph


def _finite(scores: Scores) -> Scores:
    # NaN is below no threshold and above no limit: it would pass for a confident normal.
    if not np.isfinite(scores).all():
        raise BundleError("the model gave a score that is not a number")
    return scores
