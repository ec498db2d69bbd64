"""An agent's updates, from a finished run to their outcome."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from edge_agent.codec.uplink import Floats
from edge_agent.node import guest, mail, messages, sealing
from edge_agent.node.home import Home
from edge_agent.node.messages import Outcome, Update
from edge_agent.privacy import ledger
from scheduler.units import DAY
from store import models, outbox, schema
from store.outbox import State
from store.transaction import Row, Transaction
from transport.bundle import BUNDLE_ID_BYTES

NO_RUN = 0  # A relay trains nothing, so no block is charged for its sums.
_ROUNDS_UNDER_WAY = 4
_OUTCOME_PATIENCE = 7 * DAY
_UNANSWERED = "its receipt came back, but no outcome has followed"


def queue(home: Home, tx: Transaction, run_id: int, update: Update) -> int:
    """Number the update, chain it to the one before, and put it in the outbox."""
    update, hub = _numbered(tx, update), tx.get(schema.peers, node_id=tx.fact("hub_id"))
    details = _details(run_id, update)
    return mail.queue(home, tx, hub, update, details, update.base_version, update.sequence)


def queue_unmasked(
    home: Home, tx: Transaction, run_id: int, update: Update, size: int, training: bytes
) -> int:
    """Its payload is floats. It gets a number and a bundle, of about `size` bytes, when masked."""
    placeholder, details = home.random_bytes(BUNDLE_ID_BYTES), _details(run_id, update)
    details["training"] = training
    entry = home.clock().wall, tx.fact("hub_id"), "update", placeholder, b"", details
    plain_id = tx.add_blob(messages.encode(update))
    number = outbox.add(tx, *entry, update.base_version, plain_id=plain_id)
    tx.update(schema.outbox, {"id": number}, bytes=size)
    return number


def unmasked(tx: Transaction) -> list[Row]:
    """Those that the operator has not held, oldest first."""
    waiting = tx.all(schema.outbox, state=State.WAITING, kind="update")
    return list(filter(outbox.is_unmasked, waiting))


def fill(
    home: Home, tx: Transaction, hub: Row, row: Row, masked: Update, plain: Update, round_: int
) -> None:
    """Give an unmasked update its bundle. `plain` is what went under the masks."""
    masked = _numbered(tx, masked)
    tx.update(
        schema.outbox,
        {"id": row.id},
        sequence=masked.sequence,
        body_id=tx.add_blob(messages.encode(masked)),
        plain_id=tx.add_blob(messages.encode(plain)),
        details=_details(row.details["run"], masked) | {"round": round_},
    )
    tx.drop_blob(row.plain_id)
    sealing.seal_again(home, tx, hub, tx.get(schema.outbox, id=row.id))


def in_rounds(tx: Transaction) -> Sequence[Row]:
    """Masked updates that await their outcome. Any older than the last few have lost theirs."""
    last, states = outbox.last_sequence(tx), (State.WAITING, State.DELIVERED)
    recent = tuple(range(last - _ROUNDS_UNDER_WAY + 1, last + 1))
    return [row for row in tx.all(schema.outbox, sequence=recent, state=states) if row.plain_id]


def _numbered(tx: Transaction, update: Update) -> Update:
    sequence, parent = tx.fact("last_update", [0, b""])
    update = update._replace(sequence=sequence + 1, parent=parent)
    tx.set_fact("last_update", [update.sequence, guest.digest_of(update)])
    return update


def _details(run_id: int, update: Update) -> dict[str, object]:
    return {"run": run_id, "tier": update.tier.value, "epsilon": update.epsilon}


class Residual(NamedTuple):
    """What rounding has left out of the last `updates`, and the strictest tier in it."""

    values: Floats
    tier: str
    updates: int = 1


def residual(tx: Transaction) -> Residual | None:
    kept = tx.fact("residual")
    return kept and Residual(np.frombuffer(tx.blob(kept[0]), "<f4"), *kept[1:])


def keep_residual(tx: Transaction, kept: Residual) -> None:
    clear_residual(tx)
    tx.set_fact("residual", [tx.add_large_blob(np.asarray(kept.values, "<f4").data), *kept[1:]])


def clear_residual(tx: Transaction) -> None:
    tx.drop_blob(tx.fact("residual", [None])[0])
    tx.set_fact("residual", None)


def abandon(home: Home, tx: Transaction, row: Row, state: State, reason: str) -> None:
    """End a bundle that will count for nothing."""
    outbox.settle(tx, home.clock().wall, row, state, reason)
    home.log(tx, "outbox", f"{row.kind} {row.id} {state}: {reason}")
    if row.kind == "update":
        # The residual corrects an update that the hub now never adds.
        clear_residual(tx)
        ledger.allow_another_run(tx, row.details["run"], row.base_version)


def abandon_run(home: Home, tx: Transaction, reason: str) -> None:
    """End the run in progress, if there is one, with no update. Its charge stands."""
    if run := tx.find(schema.runs, state="running"):
        ledger.allow_another_run(tx, run.id, models.numbers(tx)[models.Slot.TRAINING])
        tx.update(schema.runs, {"id": run.id}, state="abandoned")
        models.clear(tx, models.Slot.TRAINING)
        home.log(tx, "train", f"run {run.id} was abandoned: {reason}")


def hold_back(home: Home, tx: Transaction, block_id: int, reason: str) -> list[int]:
    """Keep whatever was learned from a block, and has not yet left, from leaving by itself."""
    runs = {charge.run_id for charge in tx.all(schema.charges, block_id=block_id)}
    # Any run in progress has started from the residual, which may hold some of the block.
    if tx.find(schema.runs, id=tuple(runs), state="running") or (runs and tx.fact("residual")):
        abandon_run(home, tx, reason)
    clear_residual(tx)
    waiting = tx.all(schema.outbox, state=State.WAITING, kind="update")
    held = [row.id for row in waiting if row.details["run"] in runs]
    for number in held:
        tx.update(schema.outbox, {"id": number}, state=State.HELD)
        home.log(tx, "outbox", f"update {number} held: {reason}")
    return held


def give_up_waiting(home: Home, tx: Transaction) -> bool:
    """A restored hub has forgotten the last update, and would wait for ever for another."""
    last = tx.find(schema.outbox, sequence=outbox.last_sequence(tx))
    if last is None or last.state != State.DELIVERED or last.reason == _UNANSWERED:
        return False
    if abs(home.clock().wall - last.settled_at) < _OUTCOME_PATIENCE:
        return False
    tx.update(schema.outbox, {"id": last.id}, reason=_UNANSWERED)
    ledger.allow_another_run(tx, last.details["run"], last.base_version)
    return True


def learn(home: Home, tx: Transaction, peer: Row, outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.state == "forked" and not tx.fact("halted"):
            tx.set_fact("halted", outcome.detail)
            tx.set_fact("halted_at", outcome.sequence)
            home.log(tx, "fork", f"training is stopped: {outcome.detail}")
        row = tx.find(schema.outbox, sequence=outcome.sequence, peer_id=peer.node_id)
        if row is None or row.state in (State.COUNTED, State.REFUSED, State.EXPIRED):
            continue
        if outcome.state == "counted":
            reason = f"it went into version {outcome.detail}"
            outbox.settle(tx, home.clock().wall, row, State.COUNTED, reason)
        else:
            state = State.EXPIRED if outcome.state == "expired" else State.REFUSED
            abandon(home, tx, row, state, str(outcome.detail))
