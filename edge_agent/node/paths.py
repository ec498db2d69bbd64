"""Where everything lies in a home folder."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from edge_agent.errors import BadInput


class Paths:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = folder / "node.db"
        self.draft = folder / "node.db.new"
        self.identity = folder / "identity.key"
        self.authority = folder / "authority.key"
        self.settings = folder / "settings.toml"
        self.deployed = folder / "model" / "deployed.safetensors"
        self.emcon = folder / "emcon"
        self.records = folder / "records"
        self.incoming = folder / "incoming"
        self.collateral = folder / "collateral"
        self.work = folder / "work"
        self.hooks = folder / "hooks"
        self.doorbell = folder / "doorbell"

    @property
    def subfolders(self) -> list[Path]:
        return [
            self.deployed.parent,
            self.emcon,
            self.records,
            self.incoming,
            self.work,
            self.hooks,
        ]

    @property
    def holds_node(self) -> bool:
        """Keys beside a draft are from a founding that was cut short. Alone, they lost a ledger."""
        return self.database.exists() or (self.identity.exists() and not self.draft.exists())

    def require_node(self) -> None:
        if not self.holds_node:
            raise BadInput(
                f"{self.folder} holds no node; run `edge-agent init` or `edge-agent hub init`, "
                "or name another folder with --home"
            )

    def ring(self, *, peek: bool = False) -> bool:
        """Tell the daemon that something has changed. Returns whether there is one to tell."""
        try:
            descriptor = os.open(self.doorbell, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        with os.fdopen(descriptor, "wb", buffering=0) as doorbell, suppress(BrokenPipeError):
            doorbell.write(b"" if peek else b"!")
        return True
