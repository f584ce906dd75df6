"""How much freed memory glibc's allocator keeps. Elsewhere these do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # malloc.h


def keep_little() -> None:
    """For a server. By default each thread keeps the memory of the largest picture that it saw.

    One heap keeps enough for one camera's full-size picture, since fresh pages are slow to get.
    """
    _set({_ARENA_MAX: 1, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 48 << 20})


def keep_everything() -> None:
    """For training. Mapping each large tensor anew is a third of a step on a CPU."""
    _set({_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0})


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if _GLIBC:
        for option in options.items():
            _GLIBC.mallopt(*option)
