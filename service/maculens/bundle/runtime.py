"""onnxruntime sessions, on the device that was asked for."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from maculens import allocator
from maculens.errors import DeviceError

Tensors = dict[str, NDArray[Any]]
Run = Callable[[Tensors], Tensors]
Device = Literal["auto", "cuda", "cpu"]
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# TF32 would move probabilities away from those that the thresholds were fitted on.
CUDA_PROVIDER = (_CUDA, {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})
GPU_BUILD = "onnxruntime-gpu"
ROWS = "count"  # the name of a first dimension that may have any size


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use, which in a container are fewer than the host's."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = cgroup.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Neighbours(NamedTuple):
    """The processes that share a machine with this one."""

    cores: int
    """Those of them all."""
    idle: Callable[[], bool]
    """Whether they leave a core free at this moment."""


class Runtime:
    def __init__(
        self,
        device: Device = "auto",
        threads: int | None = None,
        neighbours: Neighbours | None = None,
    ) -> None:
        _check_installation()
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the program imported it before us
        self._ort = onnxruntime
        self._required = device == "cuda"
        self.threads = threads or usable_cores()
        self.widest = max(self.threads, min(neighbours.cores, 2) if neighbours else 1)
        """The threads of a lone caller, which may borrow one core from its neighbours."""
        self._borrowed = neighbours if self.widest > self.threads else None
        self._busy: set[int] = set()
        self._try_cuda = device != "cpu" and _CUDA in onnxruntime.get_available_providers()
        if self._try_cuda:
            with redirect_stdout(sys.stderr):
                onnxruntime.preload_dlls()
        elif self._required:
            raise DeviceError(
                "CUDA was asked for, but this onnxruntime is the CPU build. "
                "Uninstall onnxruntime and install maculens with the 'gpu' extra."
            )
        _share_one_arena(onnxruntime)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count this thread as one that needs a core."""
        own = {threading.get_ident()} - self._busy
        self._busy |= own
        try:
            yield
        finally:
            self._busy -= own

    def open_trunk(self, graph: bytes) -> tuple[Run, Literal["cuda", "cpu"]]:
        """A CPU gives a lone caller every core, and each of many one, which wastes least."""
        first = self.open(graph, rows=1)
        if first.device == "cuda" or self.widest == 1:
            return first.run, first.device
        wide = self.open(graph, rows=1, threads=self.widest)
        return lambda tensors: (wide if self.has_spare_cores() else first).run(tensors), "cpu"

    def has_spare_cores(self) -> bool:
        few = len(self._busy) <= max(self.threads // 4, 1)
        return few and (not self._borrowed or self._borrowed.idle())

    def open(
        self,
        graph: bytes,
        *,
        threads: int = 1,
        rows: int | None = None,
        cpu: bool = False,
    ) -> "Session":
        """`rows` fixes the number of images, if the graph leaves that open."""
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = threads
        # A pool that spins on after a run takes the cores from the other requests' decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = 3
        if rows:
            options.add_free_dimension_override_by_name(ROWS, rows)
        if cpu or not self._try_cuda:
            return Session(self._ort.InferenceSession(graph, options, [_CPU]))
        # Its own fallback prints to standard output, where `maculens analyze` writes results.
        with redirect_stdout(sys.stderr):
            session = Session(self._ort.InferenceSession(graph, options, [CUDA_PROVIDER, _CPU]))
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
        session._model_bytes = None  # the whole file, which it keeps in order to fall back
        allocator.give_back()  # optimising a graph leaves copies of its weights behind
        self._session = session
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]
        self.device: Literal["cuda", "cpu"] = "cuda" if _CUDA in session.get_providers() else "cpu"

    def run(self, tensors: Tensors) -> Tensors:
        """Feed the graph those of the tensors that it names."""
        values = self._session.run(None, {name: tensors[name] for name in self._inputs})
        return dict(zip(self._outputs, values, strict=True))


@cache
def _share_one_arena(ort: Any) -> None:
    """Otherwise each session keeps the memory of its own busiest moment."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # Free pieces join only within a block, and a block takes no memory until it is written to.
    settings = {"initial_chunk_size_bytes": 2**28, "max_dead_bytes_per_chunk": 2**16}
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(settings))


def installed_builds() -> list[str]:
    return [name for name in ("onnxruntime", GPU_BUILD) if any(metadata.distributions(name=name))]


def _check_installation() -> None:
    if not (builds := installed_builds()):
        raise DeviceError("onnxruntime is missing. Install maculens with the 'cpu' or 'gpu' extra.")
    if len(builds) > 1:
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
            "Uninstall both, then install maculens with the 'cpu' or the 'gpu' extra."
        )
