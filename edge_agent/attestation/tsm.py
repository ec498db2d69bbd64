"""Asking Linux for a report, as Documentation/ABI/testing/configfs-tsm describes."""

import errno
from dataclasses import dataclass
from pathlib import Path

from edge_agent.errors import Failure

TSM_ROOT = Path("/sys/kernel/config/tsm/report")
# One lasting entry, so that root can make it and hand it to a daemon without privileges.
ENTRY = "edge-agent"
_ATTEMPTS = 3


@dataclass(frozen=True)
class Answer:
    provider: str
    outblob: bytes
    auxblob: bytes


def request(report_data: bytes, root: Path) -> Answer:
    entry = root / ENTRY
    try:
        if not root.is_dir():
            raise Failure(
                f"{root} is missing: evidence needs an SEV-SNP or TDX guest with Linux 6.7 or "
                "later, configfs mounted, and the sev-guest or tdx-guest driver loaded"
            )
        entry.mkdir(exist_ok=True)
        for _ in range(_ATTEMPTS):
            if answer := _ask(entry, report_data):
                return answer
    except OSError as error:
        # A hardened service sees /sys as read-only.
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise Failure(
                f"this process may not write to {entry}; as root, make that folder and give it "
                "to this user, and let the service write there: see docs/evidence.md"
            ) from None
        raise Failure(
            f"the kernel gave no report at {error.filename or entry}: {error.strerror or error}"
        ) from None
    except ValueError:
        raise Failure(f"{entry} does not behave as a configfs-tsm report does") from None
    raise Failure(f"another process keeps writing to {entry}")


def _ask(entry: Path, report_data: bytes) -> Answer | None:
    """None if someone else wrote meanwhile: the kernel counts every write in `generation`."""
    provider = (entry / "provider").read_text().strip()
    before = int((entry / "generation").read_text())
    writes = {"inblob": report_data}
    if provider == "sev_guest":
        # The default level, 0, is refused in a guest that runs under a service module.
        writes["privlevel"] = (entry / "privlevel_floor").read_bytes()
    for name, value in writes.items():
        (entry / name).write_bytes(value)
    outblob = (entry / "outblob").read_bytes()
    auxblob = (entry / "auxblob").read_bytes() if (entry / "auxblob").exists() else b""
    if int((entry / "generation").read_text()) != before + len(writes):
        return None
    return Answer(provider, outblob, auxblob)
