"""Where bundles lie on removable media: edge-agent/RECIPIENT/SENDER-NAME.bundle.

The names only save reading other nodes' files. A bundle's own seal decides whose it is.
"""

from pathlib import Path

FOLDER = "edge-agent"


def place(media: Path, sender_id: bytes, recipient_id: bytes, name: str) -> Path:
    return _root(media) / recipient_id.hex() / f"{sender_id.hex()}-{name}.bundle"


def addressed_to(media: Path, recipient_id: bytes) -> list[Path]:
    return _matching(media, f"{recipient_id.hex()}/[!.]*.bundle")


def left_by(media: Path, sender_id: bytes) -> list[Path]:
    """A node's own files, those that a pulled stick left unfinished included."""
    sender = sender_id.hex()
    return _matching(media, f"*/{sender}-*.bundle") + _matching(media, f"*/.{sender}-*.partial")


def _root(media: Path) -> Path:
    """The operator may name the stick, or our folder on it."""
    is_ours = media.name == FOLDER and any(media.glob("*/*.bundle"))
    return media if is_ours else media / FOLDER


def _matching(media: Path, pattern: str) -> list[Path]:
    return sorted(path for path in _root(media).glob(pattern) if path.is_file())
