"""Which errors are the user's to mend, and so get one sentence instead of a traceback."""

from edge_agent.errors import BadInput, Failure
from scheduler.errors import ScheduleError
from store.errors import StoreError
from transport.errors import TransportError


def as_failure(error: BaseException) -> Failure | None:
    match error:
        case Failure():
            return error
        case ScheduleError() | TransportError():
            return BadInput(str(error))
        case StoreError():
            return Failure(str(error))
        case FileNotFoundError() | NotADirectoryError() | IsADirectoryError() | FileExistsError():
            return BadInput(f"{error.filename2 or error.filename}: {error.strerror}")
        case OSError():
            return Failure(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return None
