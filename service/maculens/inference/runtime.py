"""onnxruntime sessions, on the device that was asked for."""

import math
import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from maculens.errors import DeviceError

Device = Literal["auto", "cuda", "cpu"]
Tensors = dict[str, NDArray[Any]]
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use, which in a container are fewer than the host's."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = cgroup.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Runtime:
    def __init__(self, device: Device = "auto", threads: int | None = None) -> None:
        _check_installation()
        import onnxruntime

        self._ort = onnxruntime
        self._required = device == "cuda"
        self._threads = threads or usable_cores()
        self._try_cuda = device != "cpu" and _CUDA in onnxruntime.get_available_providers()
        if self._try_cuda:
            onnxruntime.preload_dlls()
        elif self._required:
            raise DeviceError(
                "CUDA was asked for, but this onnxruntime is the CPU build. "
                "Uninstall onnxruntime and install maculens with the 'gpu' extra."
            )

    def open(self, graph: bytes, *, heavy: bool = False) -> "Session":
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = self._threads if heavy else 1
        # A spinning pool takes the cores from the other requests' decoding.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 3
        # TF32 would move probabilities away from those that the thresholds were fitted on.
        providers = [(_CUDA, {"use_tf32": 0}), _CPU] if self._try_cuda else [_CPU]
        session = Session(self._ort.InferenceSession(graph, options, providers))
        # The GPU build lists CUDA on a machine with no card, and then quietly uses the CPU.
        self._try_cuda = session.device == "cuda"
        if self._required and not self._try_cuda:
            raise DeviceError(
                "CUDA was asked for, but onnxruntime could not start it: there is no working card, "
                "or its driver, CUDA or cuDNN is missing. Check nvidia-smi."
            )
        return session


class Session:
    def __init__(self, session: Any) -> None:
        session.disable_fallback()
        self._session = session
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]
        self.device: Literal["cuda", "cpu"] = "cuda" if _CUDA in session.get_providers() else "cpu"

    def run(self, tensors: Tensors) -> Tensors:
        """Feed the graph those of the tensors that it names."""
        values = self._session.run(None, {name: tensors[name] for name in self._inputs})
        return dict(zip(self._outputs, values, strict=True))


def _check_installation() -> None:
    builds = [n for n in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=n))]
    if not builds:
        raise DeviceError("onnxruntime is missing. Install maculens with the 'cpu' or 'gpu' extra.")
    if len(builds) > 1:
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
            "Uninstall both, then install maculens with the 'cpu' or the 'gpu' extra."
        )
