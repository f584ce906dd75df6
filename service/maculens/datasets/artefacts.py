"""Results that are named by what they were made from, so that no work is done twice."""

import hashlib
import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic_core import to_json
from rich.progress import track

from maculens.bundle.runtime import usable_cores
from maculens.errors import OutOfTime
from maculens.parallel import OrderedPool

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
SAVE_EVERY = 60  # seconds: the most work that a kill can cost
ABANDONED_AFTER = 86_400


class Deadline:
    def __init__(self, minutes: float | None = None) -> None:
        self._end = math.inf if minutes is None else time.monotonic() + 60 * minutes

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def check(self) -> None:
        if self.passed:
            raise OutOfTime


NO_DEADLINE = Deadline()


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(to_json(inputs, inf_nan_mode="strings")).hexdigest()[:16]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Where to write a file or folder that is to appear at `path` whole, or not at all."""
    # Runs that share a cache may write the same file at once.
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        _remove(draft)


def remove_abandoned_drafts(folder: Path) -> None:
    """A run that is killed leaves its draft. A recent one may be another run's."""
    for draft in folder.glob(".draft-*"):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > ABANDONED_AFTER:
                _remove(draft)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def read_arrays(path: Path) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)


def tabulate(
    path: Path,
    items: Sequence[T],
    work: Callable[[T], Mapping[str, ArrayLike]],
    title: str,
    deadline: Deadline = NO_DEADLINE,
) -> Arrays:
    """One row of named arrays for each item, made on every core and kept in a .npz file."""
    if path.exists():
        return read_arrays(path)
    folder = path.with_suffix(".parts")
    parts = [read_arrays(part) for part in sorted(folder.glob("[0-9]*.npz"))]
    done = sum(len(next(iter(part.values()))) for part in parts)
    rows, due = [], time.monotonic() + SAVE_EVERY
    results = OrderedPool(usable_cores(), "rows").map(work, items[done:])
    for count, row in enumerate(track(results, title, len(items), done), done + 1):
        rows.append(row)
        if count == len(items) or deadline.passed or time.monotonic() > due:
            parts.append({name: np.array([each[name] for each in rows]) for name in row})
            _write_arrays(folder / f"{count:09}.npz", parts[-1])
            rows, due = [], time.monotonic() + SAVE_EVERY
            deadline.check()
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    _write_arrays(path, table)
    shutil.rmtree(folder)
    return table


def _write_arrays(path: Path, arrays: Arrays) -> None:
    with drafting(path) as draft:
        np.savez(draft, allow_pickle=False, **arrays)
