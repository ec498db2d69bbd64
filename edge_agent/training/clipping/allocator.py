"""Stops glibc from handing a chunk's memory to the kernel just before the next chunk needs it."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1  # from <malloc.h>
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20
_KEPT_BYTES = 256 << 20


def keep_freed_memory() -> None:
    """Trade page faults for holding on to freed memory. It affects the whole worker process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Setting either threshold stops both from adapting, so set the second only with the first.
        if libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD):
            libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
