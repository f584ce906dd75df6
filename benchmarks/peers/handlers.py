"""What the peer servers call. The PEER_* variables choose it."""

import base64
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

WORKERS = int(os.environ["PEER_WORKERS"])
PASSES = 100


class Ordinary:
    """As a team would write it without Maculens: Pillow, onnxruntime, and the trunk run once."""

    def __init__(self, folder: Path, threads: int, device: str) -> None:
        manifest = json.loads((folder / "manifest.json").read_text())
        self.names = manifest["maps"]
        self.size = (manifest["preprocessing"]["width"], manifest["preprocessing"]["height"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if device == "cuda":
            onnxruntime.preload_dlls()
        self.trunk, self.head = (
            onnxruntime.InferenceSession(
                folder / name, options, [f"{device.upper()}ExecutionProvider"]
            )
            for name in ("trunk.onnx", "head.onnx")
        )
        if not self.trunk.get_providers()[0].lower().startswith(device):
            raise RuntimeError(f"{device} did not start")
        (dropout,) = manifest["sampling"]["dropout"]
        kept = np.random.default_rng(0).random((PASSES, *dropout["shape"])) >= dropout["rate"]
        self.masks = (kept / (1 - dropout["rate"])).astype(np.float32)

    def __call__(self, data: bytes) -> dict[str, Any]:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        small = image.resize((image.width // 8, image.height // 8), Image.Resampling.NEAREST)
        lit = small.getchannel(0).point(lambda level: 255 * (level > 20)).getbbox()
        box = tuple(8 * edge for edge in lit) if lit else None
        pixels = np.asarray(image.resize(self.size, Image.Resampling.BILINEAR, box))
        (features,) = self.trunk.run(["features"], {"pixels": pixels[None]})
        outputs = self.head.run(None, {"features": features, "mask": self.masks})
        probabilities, maps = (1 / (1 + np.exp(-logits)) for logits in outputs)
        quantiles = np.quantile(probabilities, (0.5, 0.05, 0.95), axis=0).T.tolist()
        return {
            name: {"probability": median, "interval": interval, "map": _png(cells)}
            for name, (median, *interval), cells in zip(self.names, quantiles, maps, strict=True)
        }


def _png(cells: Any) -> str:
    saved = io.BytesIO()
    Image.fromarray((cells * 255).astype(np.uint8)).save(saved, "PNG")
    return base64.b64encode(saved.getvalue()).decode()


def open_handler() -> Callable[[bytes], dict[str, Any]]:
    folder, device = Path(os.environ["PEER_BUNDLE"]), os.environ["PEER_DEVICE"]
    threads = 1 if WORKERS > 1 else 0  # 0 is onnxruntime's default: every core
    if os.environ["PEER_HANDLER"] == "ordinary":
        return Ordinary(folder, threads, device)
    from maculens import Analyzer

    analyzer = Analyzer(folder, device=device, threads=threads)
    return lambda data: analyzer.analyze(data).model_dump(mode="json")
