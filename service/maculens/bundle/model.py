"""A model bundle, opened, checked and ready to run."""

import hashlib
import threading
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import get_args

import numpy as np
from pydantic import ValidationError

from maculens.bundle.batching import Tensors
from maculens.bundle.manifest import Check, Manifest
from maculens.bundle.runtime import Runtime, Session
from maculens.bundle.sampling import Scores, dropout_masks, sigmoid
from maculens.bundle.vocabulary import Modality
from maculens.errors import BundleError, DeviceError, describe
from maculens.imaging.preparation import Pixels

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Samples:
    logits: Scores
    """Passes by findings."""
    maps: dict[str, Scores]
    """Each cell's probability, from its mean logit over the calibrated passes."""


class Bundle:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self._folder, self._runtime = folder, runtime
        self._explaining = threading.Lock()
        try:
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
        except DeviceError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            reason = describe(error.errors()) if isinstance(error, ValidationError) else error
            raise BundleError(f"The bundle {folder} cannot be served: {reason}") from error

    def encode(self, pixels: Pixels) -> Tensors:
        """Run the trunk. The gate and the head take what they need from the result."""
        tensors: Tensors = {"pixels": pixels[None]}
        return tensors | self._trunk(tensors)

    def gate_scores(self, encoded: Tensors) -> Scores:
        if not self.manifest.gate:
            return np.zeros(0)
        return _finite(self._sessions["gate.onnx"].run(encoded)["scores"].reshape(-1))

    def failed_check(self, encoded: Tensors) -> Check | None:
        """The check that is furthest over its limit, if any is."""
        checks = self.manifest.gate
        excess = self.gate_scores(encoded) - [check.limit for check in checks]
        return checks[excess.argmax()] if (excess > 0).any() else None

    def sample(self, encoded: Tensors, passes: int = 0) -> Samples:
        """Run the head for the calibrated passes, and on to `passes` if that is more."""
        sampling = self.manifest.sampling
        total = max(passes, sampling.passes) if sampling.dropout else 1
        starts = [
            *range(0, sampling.passes, sampling.chunk),
            *range(sampling.passes, total, sampling.chunk),
        ]
        logits, maps = [], np.zeros(1)
        for start, end in zip(starts, [*starts[1:], total], strict=True):
            outputs = self._run_head(encoded | dropout_masks(sampling, start, end - start))
            logits.append(outputs["logits"])
            if self.manifest.maps and end <= sampling.passes:
                maps = maps + outputs["maps"] * ((end - start) / sampling.passes)
        named = dict(zip(self.manifest.maps, sigmoid(maps), strict=bool(self.manifest.maps)))
        return Samples(np.concatenate(logits), named)

    def plain_logits(self, encoded: Tensors) -> Scores:
        """One pass with dropout off, to compare the sampled ones with."""
        masks = {
            d.input: np.ones((1, *d.shape), np.float32) for d in self.manifest.sampling.dropout
        }
        logits: Scores = self._run_head(encoded | masks)["logits"][0]
        return logits

    def relevance(self, pixels: Pixels, label: str) -> Scores:
        """Each input pixel's share in raising that class."""
        target = np.array(
            [[name == label for name in self.manifest.vocabulary.classes]], np.float32
        )
        with self._explaining:  # one at a time: it uses every core, and keeps every activation
            heat = self._relevance.run({"pixels": pixels[None], "target": target})["relevance"]
        return _finite(heat)

    @cached_property
    def _relevance(self) -> Session:
        """Opened on first use, so that it costs a service that never explains nothing."""
        graph = _verified(
            self._folder / "relevance.onnx", self.manifest.checksums["relevance.onnx"]
        )
        return self._runtime.open(graph, threads=self._runtime.threads, large=True)

    def _run_head(self, tensors: Tensors) -> Tensors:
        outputs = self._sessions["head.onnx"].run(tensors)
        _finite(outputs["logits"])
        return outputs

    def _warm_up(self) -> None:
        steps, sampling = self.manifest.preprocessing, self.manifest.sampling
        shape = (steps.height, steps.width, len(steps.mode))
        encoded = self.encode(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8))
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


def open_bundles(folder: Path | None, runtime: Runtime) -> dict[str, Bundle]:
    """Open one bundle, or each in a folder of them; by default the shipped ones."""
    folder = folder or _shipped()
    bundles: dict[str, Bundle] = {}
    for path in _bundle_folders(folder):
        bundle = Bundle(path, runtime)
        if bundles.setdefault(bundle.manifest.name, bundle) is not bundle:
            raise BundleError(f"Two bundles in {folder} are named {bundle.manifest.name}.")
    return bundles


def find_bundle(source: Path) -> Path:
    """The folder of the one bundle at a path, or else of the shipped bundle of that name."""
    if str(source) in get_args(Modality) and not any(source.glob(f"**/{MANIFEST}")):
        source = _shipped() / source
    folder, *others = _bundle_folders(source)
    if others:
        raise BundleError(f"{source} holds several bundles. Name one of them.")
    return folder


def _bundle_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BundleError(f"The models folder {folder} does not exist.")
    # Any trace of a bundle counts, so that one which lost its manifest is not skipped in silence.
    traces = (MANIFEST, "*.onnx", f"[!.]*/{MANIFEST}", "[!.]*/*.onnx")
    if folders := sorted({path.parent for trace in traces for path in folder.glob(trace)}):
        return folders
    raise BundleError(f"The folder {folder} holds no bundle.")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=1).encode() + b"\n")


def _shipped() -> Path:
    package = Path(str(resources.files("maculens")))
    in_wheel = package / "models"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "models"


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
