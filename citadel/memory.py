"""What keeps a process that runs for months small."""

import ctypes
import gc
import os
import platform
import sys

_M_ARENA_MAX = -8  # from glibc's malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Call it before there are threads. glibc would give each of gRPC's a heap that the others cannot reuse."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_unused() -> None:
    """Before a long rest. gRPC's calls end in reference cycles, and glibc keeps the pages that it frees mid-heap."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(0))


def do_without_rich() -> None:
    """Call it before importing structlog, which loads rich if it can, for tracebacks that we do not use."""
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
