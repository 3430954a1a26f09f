"""Reusing freed memory while a network runs.

glibc hands each large block back to the system when it is freed. A network then faults in all its activations anew at
every step, which takes a fifth of the time on a CPU.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_USUAL = 32 * 2**20  # where glibc's own threshold ends up, with twice that for trimming
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_holders: list[None] = []


@contextmanager
def recycling() -> Iterator[None]:
    _holders.append(None)
    _keep(2**30 - 1)
    try:
        yield
    finally:
        _holders.pop()
        if not _holders:
            _keep(_USUAL)


def _keep(size: int) -> None:
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, size)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2 * size)
