"""Giving memory back between the stages of a large model's round."""

import ctypes
import gc
import platform

_LARGE_MODEL = 1_000_000  # parameters


def release(parameters: int) -> None:
    """Gradients leave several models' worth in reference cycles, and in glibc's heap."""
    if parameters >= _LARGE_MODEL:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
