"""Files that are whole or absent, whenever the power fails."""

import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
PRIVATE = 0o600
SHARED = 0o644
_SECONDS_TO_LOCK = 3600.0


@contextmanager
def replacing(path: Path, *, mode: int = PRIVATE, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    try:
        descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, f".{path.name}.", path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            with suppress(OSError):  # Some removable media have no locks, and are never swept.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield file
            file.flush()
            _adopt(descriptor, path.parent, mode)
            if durable:
                os.fsync(descriptor)
            Path(partial).replace(path)
    except BaseException as error:
        with suppress(OSError):
            Path(partial).unlink()
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)  # A failed write does not say where.
        raise
    sync_folder(path.parent, durable=durable)


def write_atomically(path: Path, data: bytes, *, mode: int = PRIVATE, durable: bool = True) -> None:
    with replacing(path, mode=mode, durable=durable) as file:
        file.write(data)


def erase_abandoned(folder: Path) -> None:
    """Partial files whose writers were killed. A living writer holds its file's lock."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            # An empty one may be so new that its writer has yet to lock it.
            if status.st_size or abs(time.time() - status.st_mtime) > _SECONDS_TO_LOCK:
                path.unlink()


def make_folder(folder: Path, *, mode: int = 0o777, durable: bool = True) -> None:
    """With its parents. All are synced, since a try that failed may have made any of them."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    folder = folder.resolve()
    while durable and not folder.is_mount():
        folder = folder.parent
        if os.access(folder, os.R_OK | os.W_OK):
            sync_folder(folder)


def sync_folder(folder: Path, *, durable: bool = True) -> None:
    if not durable:
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shared folders have no way to be synced.
            raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        os.close(descriptor)


def _adopt(descriptor: int, folder: Path, mode: int) -> None:
    """Give the file to its folder's owner, so that `sudo` leaves nothing the daemon can't read."""
    try:
        os.fchmod(descriptor, mode)
        if os.geteuid() == 0:
            owner = folder.stat()
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
    except PermissionError:
        pass  # FAT, on removable media, has neither modes nor owners.
