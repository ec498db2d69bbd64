"""The operator's folder of certificates and collateral. Files are known by content, not name."""

import base64
import json
import re
from pathlib import Path

from edge_agent.errors import BadInput

MAX_FILE_BYTES = 256_000
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]*)-----END CERTIFICATE-----")


def read_folder(folder: Path) -> dict[Path, bytes]:
    """A missing folder is an empty one, since some hosts supply every certificate."""
    try:
        paths = sorted(folder.iterdir()) if folder.exists() else []
        return {
            path: path.read_bytes()
            for path in paths
            if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
        }
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or folder}: {error.strerror}") from None


def as_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace").strip("\0\x1a")


def certificates_in(data: bytes) -> list[bytes]:
    """The DER of each PEM block, or else the data itself, which may be DER."""
    try:
        return [base64.b64decode(block) for block in _PEM.findall(as_text(data))] or [data]
    except ValueError:
        return []
