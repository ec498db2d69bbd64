"""EMCON orders on disk, outside the database.

Nothing may be sent unless a permit file exists and the orders can be read. Senders hold the
folder's lock, shared, across each send. Every change takes it alone and removes the permit first,
which needs no disk space. So silence cannot race a send, and a change that fails leaves silence.
"""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from edge_agent.errors import BadInput, Failure
from edge_agent.node.clocks import Clock
from edge_agent.node.locks import locked
from scheduler.clock import Instant
from scheduler.emcon import OPEN, RESTRICTED, SILENT, Jump, Level, Mode, Order, Orders
from scheduler.units import DAY
from scheduler.windows import Once, Repeating
from store.files import sync_folder, write_atomically

_FORMAT = 1
_JOURNAL_ENTRIES = 100
_UNGATED = "ungated"
NEWER_ORDERS = "the EMCON orders are in a newer format, which means silent: upgrade edge-agent"
# A reboot lengthens a countdown by at most this much, beyond the time switched off.
COUNTDOWN_SAVED_EVERY = 300.0


@dataclass(frozen=True)
class Policy:
    """`journal` holds (token, time, message) for each change until the audit log can take it."""

    orders: Orders
    levels: tuple[Level, ...] = ()
    journal: tuple[tuple[str, float, str], ...] = ()
    next_id: int = 1
    readable: bool = True
    is_newer: bool = False  # Unreadable here, but not to be replaced.

    def level_named(self, name: str) -> Level:
        known = {level.name.casefold(): level for level in (OPEN, RESTRICTED, SILENT, *self.levels)}
        if level := known.get(name.strip().casefold()):
            return level
        raise BadInput(f"{name!r} is not an EMCON level; choose from {', '.join(known)}")

    def noting(self, message: str) -> Policy:
        entry = secrets.token_hex(6), self.orders.anchor.wall, message
        return replace(self, journal=(*self.journal, entry)[-_JOURNAL_ENTRIES:])


class OrderBook:
    def __init__(self, folder: Path, clock: Clock, *, durable: bool = True) -> None:
        self._folder = folder
        self._permit = folder / "permit"
        self._file = folder / "orders.json"
        self._clock = clock
        self._durable = durable
        self._parsed: tuple[bytes, Policy] | None = None

    def start(self) -> None:
        self._save(Policy(Orders(OPEN, self._clock())))
        self._allow()

    def sending(self) -> AbstractContextManager[None]:
        """While this is held, no order can return."""
        return locked(self._folder, shared=True)

    def sending_ungated(self) -> AbstractContextManager[None]:
        """For a program that cannot ask the gate. No order returns until it has been stopped."""
        (self._folder / _UNGATED).mkdir(exist_ok=True)
        return locked(self._folder / _UNGATED, shared=True)

    def read(self) -> Policy:
        """The policy as it stands now."""
        stored = self._stored()
        orders = stored.orders.at(self._clock())
        if orders.standing.mode != Mode.SILENT and not os.access(self._permit, os.F_OK):
            orders = replace(orders, standing=SILENT)
        return replace(stored, orders=orders)

    def change(self, edit: Callable[[Policy], Policy], *, must_save: bool = True) -> Policy:
        """Standing silence need not be saved, since the missing permit is that order."""
        with locked(self._folder):
            if (policy := self.read()).is_newer and must_save:
                raise Failure(NEWER_ORDERS)
            policy = edit(self._noting_time(policy))
            try:
                self._forbid()
                if not policy.is_newer:
                    self._save(policy)
                if policy.orders.standing.mode != Mode.SILENT:
                    self._allow()
            except OSError as error:
                self._fall_silent(error, must_save)
        policy = self.read()
        if policy.orders.restrict:
            with suppress(FileNotFoundError), locked(self._folder / _UNGATED):
                pass
        return policy

    def keep_time(self) -> Policy:
        """Save countdowns and any clock jump, so that they outlast a reboot."""
        policy = self.read()
        if policy.readable and _worth_saving(self._stored().orders, policy.orders):
            with suppress(OSError), locked(self._folder):
                policy = self._noting_time(self.read())
                self._save(policy)
        return policy

    def _noting_time(self, policy: Policy) -> Policy:
        """Journal what has happened by itself since the last save."""
        before, now = self._stored().orders, policy.orders
        if now.jump is not None and now.jump != before.jump:
            effect = "; silent until the clock is confirmed" if now.jump.shuts_gate else ""
            policy = policy.noting(f"the clock {now.jump}{effect}")
        if now.standing != before.standing:
            policy = policy.noting("silent, since an order could not be saved when it was given")
        was, is_now = ({order.id: order for order in each.in_force} for each in (before, now))
        for number in sorted(was.keys() ^ is_now.keys()):
            event = "began" if number in is_now else "ended"
            policy = policy.noting(f"order {number} {event}; the level is {now.level.name}")
        return policy

    def _stored(self) -> Policy:
        try:
            data = _contents(self._file)
            if self._parsed is None or self._parsed[0] != data:
                if (fields := json.loads(data))["format"] > _FORMAT:
                    return Policy(Orders(SILENT, self._clock()), readable=False, is_newer=True)
                self._parsed = data, _parse(fields)
            return self._parsed[1]
        except OSError, ValueError, KeyError, TypeError:
            return Policy(Orders(SILENT, self._clock()), readable=False)

    def _save(self, policy: Policy) -> None:
        fields = asdict(policy) | {"format": _FORMAT}
        del fields["readable"], fields["is_newer"]
        write_atomically(self._file, json.dumps(fields).encode(), durable=self._durable)

    def _fall_silent(self, error: OSError, must_save: bool) -> None:
        """A change may fail with the old permit still there, or with the new one in place."""
        unsaved = f"the order could not be saved ({error.strerror})"
        try:
            self._forbid()
        except OSError:
            raise Failure(
                f"{unsaved}, and nor could silence; stop the daemon, and check the disk"
            ) from None
        if must_save:
            raise Failure(f"{unsaved}, so this node is now silent until an order can be") from None

    def _forbid(self) -> None:
        self._permit.unlink(missing_ok=True)
        sync_folder(self._folder, durable=self._durable)

    def _allow(self) -> None:
        write_atomically(self._permit, b"", durable=self._durable)


def _contents(path: Path) -> bytes:
    """Read for every datagram, so without the cost of a buffered file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def _worth_saving(stored: Orders, current: Orders) -> bool:
    def counting(orders: Orders) -> list[tuple[int, bool]]:
        return [(order.id, order.countdown > 0) for order in orders.timed]

    age = current.anchor.surely_since(stored.anchor)
    return (
        stored.jump != current.jump
        or stored.anchor.boot != current.anchor.boot
        or counting(stored) != counting(current)
        or age >= (COUNTDOWN_SAVED_EVERY if current.timed else DAY)
    )


def _parse(fields: dict[str, Any]) -> Policy:
    if fields["format"] != _FORMAT:
        raise ValueError("another format")
    saved = fields["orders"]
    wall, uptime, boot = saved["anchor"]
    orders = Orders(
        _level(saved["standing"]),
        Instant(float(wall), float(uptime), boot),
        tuple(map(_order, saved["timed"])),
        saved["jump"] and Jump(**saved["jump"]),
    )
    levels, journal = map(_level, fields["levels"]), map(tuple, fields["journal"])
    return Policy(orders, tuple(levels), tuple(journal), int(fields["next_id"]))


def _order(fields: dict[str, Any]) -> Order:
    when = fields["when"] and (Repeating if "period" in fields["when"] else Once)(**fields["when"])
    counts = float(fields["countdown"]), float(fields["lingers"])
    return Order(int(fields["id"]), _level(fields["level"]), when, *counts)


def _level(fields: dict[str, Any]) -> Level:
    kinds = None if fields["kinds"] is None else tuple(fields["kinds"])
    caps = fields["bytes_per_hour"], fields["seconds_per_hour"]
    return Level(fields["name"], Mode(fields["mode"]), *caps, kinds)
