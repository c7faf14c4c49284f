"""The one setting of the C allocator that the CA and the agent need."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8  # from glibc's malloc.h


def share_one_heap() -> None:
    """Call it before there are threads. glibc would give each of gRPC's a heap that the others cannot reuse."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
