"""A node's home folder, opened: its store, keys, settings and clock."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.node.clocks import Clock, system_clock
from edge_agent.node.locks import locked
from edge_agent.node.orders import OrderBook
from edge_agent.node.paths import Paths
from edge_agent.readers.settings import read_toml
from edge_agent.settings import Settings, normalised, resolve
from store import audit
from store.database import PATIENCE_SECONDS, Database
from store.files import make_folder, sync_folder, write_atomically
from store.transaction import Transaction
from transport.errors import NewerFormatError, TransportError
from transport.identity import Identity
lazy from edge_agent.node.guest import Guest


class Home:
    def __init__(
        self,
        folder: Path,
        clock: Clock = system_clock,
        random_bytes: Callable[[int], bytes] = os.urandom,
        *,
        durable: bool = True,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        self.paths = Paths(folder)
        self.clock = clock
        self.random_bytes = random_bytes
        self.durable = durable
        self.orders = OrderBook(self.paths.emcon, clock, durable=durable)
        self.guest: Guest | None = None  # only in an attested hub's daemon and its workers
        self._patience = patience
        self._settings: tuple[object, Settings] | None = None

    @property
    def exists(self) -> bool:
        return self.paths.holds_node

    @contextmanager
    def founding(self, role: str, name: str) -> Iterator[Transaction]:
        """Make the folder, keys and store of a new node. It is one once its store has its name."""
        make_folder(self.paths.folder, mode=0o711, durable=self.durable)
        for folder in self.paths.subfolders:
            # Other programs read the deployed model, and nothing else.
            folder.mkdir(0o755 if folder == self.paths.deployed.parent else 0o700, exist_ok=True)
        with locked(self.paths.work):
            if self.exists:
                raise BadInput(f"{self.paths.folder} already holds a node; choose another --home")
            self._discard_draft()
            try:
                self.database = Database.create(self.paths.draft, durable=self.durable)
                self.orders.start()
                self.make_keys()
                with self.write() as tx:
                    tx.set_fact("role", role)
                    tx.set_fact("name", name)
                    self.log(tx, "node", f"made {role} {name}, {self.identity.public.fingerprint}")
                    yield tx
                self.database.close_as(self.paths.database)
            finally:
                self.close()
                with suppress(OSError):
                    self._discard_draft()

    def _discard_draft(self) -> None:
        if self.paths.draft.exists():
            self.paths.identity.unlink(missing_ok=True)
            sync_folder(self.paths.folder, durable=self.durable)
            self.paths.draft.unlink()

    def make_keys(self) -> None:
        """In place of any keys but those that only a later release can read."""
        try:
            self.reload_keys()
        except (FileNotFoundError, TransportError) as fault:
            if isinstance(fault, NewerFormatError):
                raise
        self.save_keys(Identity.generate(self.random_bytes))

    def save_keys(self, identity: Identity) -> None:
        write_atomically(self.paths.identity, identity.to_bytes(), durable=self.durable)
        self.identity = identity

    def reload_keys(self) -> None:
        """Another process may have changed them."""
        if (stored := self.paths.identity.read_bytes()) != self.identity.to_bytes():
            # Its writer may not have synced, and a peer cannot follow keys back.
            sync_folder(self.paths.folder, durable=self.durable)
            self.identity = Identity.from_bytes(stored)

    @cached_property
    def identity(self) -> Identity:
        return Identity.from_bytes(self.paths.identity.read_bytes())

    @cached_property
    def database(self) -> Database:
        self.paths.require_node()
        if not self.paths.database.exists():
            raise Failure(
                f"{self.paths.database} is missing. It held the privacy ledger, so no new one is "
                "made in its place; put the file back"
            )
        return Database.open(self.paths.database, durable=self.durable, patience=self._patience)

    def read(self) -> AbstractContextManager[Transaction]:
        return self.database.read()

    def write(self) -> AbstractContextManager[Transaction]:
        return self.database.write()

    def close(self) -> None:
        if database := self.__dict__.pop("database", None):
            database.close()

    def log(self, tx: Transaction, event: str, message: str) -> None:
        audit.record(tx, self.clock().wall, event, message)

    def own_settings(self) -> dict[str, Any]:
        return normalised(read_toml(self.paths.settings)) if self.paths.settings.exists() else {}

    def save_settings(self, own: Mapping[str, Any]) -> None:
        write_atomically(self.paths.settings, tomli_w.dumps(own).encode(), durable=self.durable)

    def settings(self, tx: Transaction) -> Settings:
        path, policy, agents = self.paths.settings, tx.fact("policy"), tx.fact("reporting_agents")
        sources = path.exists() and path.read_bytes(), policy, agents
        if self._settings is None or self._settings[0] != sources:
            own = self.own_settings()
            if agents and isinstance(training := own.get("training", {}), dict):
                own["training"] = {"agents": agents} | training
            settings = resolve(own, policy, str(path))
            require_same_secrecy(tx, settings, str(path))
            self._settings = sources, settings
        return self._settings[1]


def is_hub(tx: Transaction) -> bool:
    return bool(tx.fact("role") == "hub")


def is_relay(tx: Transaction) -> bool:
    """A relay is a hub too."""
    return is_hub(tx) and tx.fact("hub_id") is not None


def is_secure(tx: Transaction) -> bool:
    """The fact is the smallest cohort. It is fixed when a hub is made, and pinned in its grants."""
    return tx.fact("secure") is not None


def require_same_secrecy(tx: Transaction, settings: Settings, source: str) -> None:
    if is_hub(tx) and settings.aggregation.secrecy != (smallest := tx.fact("secure")):
        made = f"secure = true and smallest_cohort = {smallest}" if smallest else "secure = false"
        raise Refused(
            f"{source}: this hub was made with aggregation.{made}, which its grants pin; "
            "to change that, make a new hub and enrol the agents there"
        )


def require_hub(tx: Transaction) -> None:
    if not is_hub(tx):
        raise BadInput("this command is for a hub, and this home is an agent's")


def require_top(tx: Transaction) -> None:
    require_hub(tx)
    if is_relay(tx):
        raise Refused("this hub is a relay, and only the top hub publishes versions; do that there")


def require_agent(tx: Transaction) -> None:
    if is_hub(tx):
        raise BadInput("this command is for an agent, and this home is a hub's")


def require_fleet(tx: Transaction) -> None:
    if tx.fact("layout") is None:
        raise BadInput("this agent has no model yet; run `edge-agent join GRANT --recipe FILE`")
