"""What only the C library can do with memory."""

import ctypes
import gc
import os
import platform
from typing import IO

_LARGE_MODEL = 1_000_000  # parameters
_CLOSE_ON_EXEC = 1


def unnamed_file() -> IO[bytes]:
    """It needs no disk. Pythons built for old systems, as conda's are, lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"edge-agent", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")


def release(parameters: int) -> None:
    """A round's gradients leave several models' worth in reference cycles, and in glibc's heap."""
    if parameters >= _LARGE_MODEL:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
