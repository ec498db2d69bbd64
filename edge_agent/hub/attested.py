"""A hub in a confidential guest: its key and evidence, and their way to its agents."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edge_agent.errors import Failure, Refused
from edge_agent.hub import intake, serials
from edge_agent.node import guest, mail
from edge_agent.node.guest import Guest
from edge_agent.node.home import Home, is_hub, is_relay
from edge_agent.node.messages import Evidence
from store import schema
from store.transaction import Row, Transaction
lazy from edge_agent import attestation

NO_RELAYS = "a relay sees its agents' updates and cannot be attested, so it cannot serve"
_RENEWALS = 4  # within the greatest age
_LOOK_EVERY = 60.0
_POLL_SECONDS = 0.1
_ORDERED = "ordered"


@dataclass(frozen=True)
class Image:
    """What the measured command line says. The settings cannot, since they are the host's."""

    recipe: Path | None = None
    collateral: Path | None = None
    tsm: Path | None = None


class Attester:
    """Made once for each start of a daemon. With no image, the node runs unattested."""

    def __init__(self, home: Home, image: Image | None) -> None:
        with home.read() as tx:
            _require_fit(home, tx, image)
        home.guest = Guest(home.random_bytes(guest.KEY_BYTES), image.recipe) if image else None
        self._home, self._image = home, image
        self._look_at = -math.inf
        self._made: tuple[float, object] | None = None

    def attend(self) -> bool:
        """Call often. Returns whether there may be news for agents."""
        home = self._home
        if (uptime := home.clock().uptime) < self._look_at:
            return False
        key = home.guest.key if home.guest else b""
        with home.read() as tx:
            is_new = tx.fact("guest_key", b"") != key
        if is_new:
            with home.write() as tx:
                _change_key(home, tx, key)
        self._look_at = uptime + _LOOK_EVERY if self._image else math.inf
        return (self._image is not None and self._renew(self._image, key)) or is_new

    def _renew(self, image: Image, key: bytes) -> bool:
        home = self._home
        now, folder = home.clock().wall, image.collateral or home.paths.collateral
        with home.read() as tx:
            lasts = home.settings(tx).attestation.max_age / _RENEWALS
        files = {(path.name, path.lstat().st_mtime_ns) for path in folder.glob("*")}
        if self._made and abs(now - self._made[0]) < lasts and self._made[1] == files:
            return False
        try:
            binding, root = guest.binding(home.identity.first, key), attestation.TSM_ROOT
            evidence = attestation.produce(binding, folder, image.tsm or root, now)
        except Failure as fault:
            with home.write() as tx:
                if str(fault) != tx.fact("evidence_fault"):
                    tx.set_fact("evidence_fault", str(fault))
                    home.log(tx, "attestation", f"no evidence could be made: {fault}")
            return False
        with home.write() as tx:
            _announce(home, tx, key, evidence)
            platform, measurement = attestation.describe(evidence)
            home.log(tx, "attestation", f"made {platform} evidence of measurement {measurement}")
        self._made = now, files
        return True


def is_attested(home: Home, tx: Transaction) -> bool:
    return bool(tx.fact("guest_key") or home.settings(tx).attestation.measurements)


def has_relays(tx: Transaction) -> bool:
    relays = (member for member in tx.all(schema.members) if member.speaks_for)
    return is_relay(tx) or any(mail.member(tx, member.peer_id) for member in relays)


def lacks_key(home: Home, tx: Transaction) -> bool:
    """Whether updates are sealed to a key that this process does not have."""
    key = tx.fact("guest_key")
    return bool(key) and (home.guest is None or home.guest.key != key)


def prepare(home: Home, tx: Transaction, peer: Row) -> None:
    if (newest := tx.fact("own_evidence")) is None:
        return
    told = tx.get(schema.members, peer_id=peer.node_id).evidence_serial
    serials.send_once(home, tx, peer, Evidence(*newest), told)


def delivered(tx: Transaction, row: Row) -> None:
    if row.kind == "evidence":
        tx.update(schema.members, {"peer_id": row.peer_id}, evidence_serial=row.details["serial"])


def order_round(home: Home) -> int | None:
    """Have the daemon close the round, and wait for the version that it publishes, if any."""
    no_daemon = Refused(
        "only the running daemon of an attested hub can read updates; start it with "
        "`run --attested`, and its agents will send them again"
    )
    if not home.paths.ring(peek=True):
        raise no_daemon
    with home.write() as tx:
        tx.set_fact("round_order", _ORDERED)
    running = home.paths.ring()
    while running:
        time.sleep(_POLL_SECONDS)
        with home.read() as tx:
            answer = tx.fact("round_order")
        if answer != _ORDERED:
            if isinstance(answer, str):
                raise Failure(answer)
            return None if answer is None else int(answer)
        running = home.paths.ring(peek=True)
    with home.write() as tx:
        tx.set_fact("round_order", None)
    raise no_daemon


def is_round_ordered(tx: Transaction) -> bool:
    return bool(tx.fact("round_order") == _ORDERED)


def obey(home: Home, close_round: Callable[[], int | None]) -> None:
    """The daemon's side of `order_round`."""
    answer: int | str | None = "the daemon's worker failed; `status` says why"
    try:
        answer = close_round()
    finally:
        with home.write() as tx:
            tx.set_fact("round_order", answer)


def _require_fit(home: Home, tx: Transaction, image: Image | None) -> None:
    if image is None:
        if is_hub(tx) and home.settings(tx).attestation.measurements:
            raise Refused("this hub's grants demand attestation; start it with `run --attested`")
    elif not is_hub(tx):
        raise Refused("only a hub runs attested, and this home is an agent's")
    elif has_relays(tx):
        raise Refused(f"{NO_RELAYS} in this fleet; revoke it, or run without --attested")
    elif tx.fact("holdout") and image.recipe is None:
        raise Refused(
            "the held-out set needs the recipe, and an attested hub runs no code from its home; "
            "name a copy inside the measured image with --recipe"
        )


def _change_key(home: Home, tx: Transaction, key: bytes) -> None:
    tx.set_fact("guest_key", key)
    tx.set_fact("own_evidence", None)
    if not key:
        _announce(home, tx, b"", b"")
    for update in tx.all(schema.updates, state=intake.BUFFERED):
        if update.guest_key:
            intake.await_again(home, tx, update)
    home.log(tx, "attestation", "made a new guest key" if key else "no longer runs attested")


def _announce(home: Home, tx: Transaction, key: bytes, evidence: bytes) -> None:
    serial = serials.after(home, tx.fact("evidence_serial", 0))
    tx.set_fact("evidence_serial", serial)
    tx.set_fact("own_evidence", Evidence(serial, key, evidence))
    tx.set_fact("evidence_fault", None)
