"""An agent in a secure fleet: its update waits unmasked, and leaves only masked for one round."""

import math
from itertools import islice

import numpy as np

from edge_agent.agent import updates
from edge_agent.agent.role import AgentRole
from edge_agent.codec import planes, uplink
from edge_agent.errors import BadInput
from edge_agent.node import demand, mail, messages, windows
from edge_agent.node.home import Home
from edge_agent.node.messages import (
    SHORT_HASH_BYTES,
    Descriptor,
    Invitation,
    Message,
    Offer,
    Roll,
    Shares,
    Update,
)
from edge_agent.node.versions import layout_of
from edge_agent.privacy import ledger
from edge_agent.secure import protocol, terms
from edge_agent.secure.progress import invitation
from edge_agent.secure.protocol import Round
from edge_agent.tiers import strictest_tier
from scheduler.clock import Instant
from scheduler.units import DAY, HOUR
from store import outbox, schema
from store.outbox import State
from store.transaction import Row, Transaction
from transport.identity import PublicIdentity
from transport.rotation import openers

_WINDOWS_FORESEEN = 100
# While an update waits it is offered again, so that the hub goes on expecting it.
_OFFERED_AT_LEAST_EVERY, _OFFERED_AT_MOST_EVERY = 6 * HOUR, 10.0


class MemberRole(AgentRole):
    def accept(self, tx: Transaction, peer: Row, message: Message) -> None:
        match message:
            case Invitation():
                _take_invitation(self._home, tx, message)
            case Roll():
                _answer(self._home, tx, peer, message)
            case _:
                super().accept(tx, peer, message)

    def prepare(self, tx: Transaction, peer: Row) -> None:
        """An update is used in one round only, so it is masked only once it can leave."""
        super().prepare(tx, peer)
        if demand.verdict(self._home, tx).fault:
            return
        descriptor = invitation(self._home, tx)
        for row in updates.unmasked(tx):
            if reason := descriptor and _expiry(tx, row, descriptor):
                updates.abandon(self._home, tx, row, State.EXPIRED, reason)
                continue
            if descriptor and row.details["training"] == descriptor.training:
                _mask(self._home, tx, peer, row, descriptor)
            else:
                _offer(self._home, tx, peer, row)
            break

    def delivered(self, tx: Transaction, row: Row) -> None:
        super().delivered(tx, row)
        if row.kind == "update":
            # One run ahead, so that the contact which releases shares can also upload.
            ledger.allow_another_run(tx, row.details["run"], row.base_version)


def _read(tx: Transaction, descriptor: Descriptor) -> Round:
    authority = PublicIdentity.from_bytes(tx.fact("authority"))
    return Round.vouched(descriptor, authority, tx.fact("hub_id"), tx.fact("secure"))


def _take_invitation(home: Home, tx: Transaction, invited: Invitation) -> None:
    descriptor, declined = invited.descriptor, None
    try:
        round_ = _read(tx, descriptor)
        round_.seat_of(home.identity.public)
        held = tx.find(schema.versions, number=descriptor.model)
        if held and held.digest[:SHORT_HASH_BYTES] != descriptor.model_digest:
            raise BadInput(f"its version {descriptor.model} is not the one held here")
    except BadInput as fault:
        declined = f"this agent refused round {descriptor.number}, because {fault}"
        home.log(tx, "refused", declined)
    else:
        if tx.find(schema.descriptors, digest=round_.digest):
            return  # It has masked for this round, or knows it to be closed.
    kept = [messages.encode(descriptor), home.clock(), invited.lasts]
    tx.set_fact("invitation", None if declined else kept)
    tx.set_fact("declined", declined)


def _expiry(tx: Transaction, row: Row, descriptor: Descriptor) -> str | None:
    if row.base_version < descriptor.oldest_base:
        return f"its base, version {row.base_version}, is too old or was rolled back"
    in_force = terms.training_digest(tx.fact("policy"))
    is_outdated = row.details["training"] not in (descriptor.training, in_force)
    return "the fleet's training settings have changed since it was made" if is_outdated else None


def _offer(home: Home, tx: Transaction, hub: Row, row: Row) -> None:
    settings, now = home.settings(tx), home.clock()
    every = min(_OFFERED_AT_LEAST_EVERY, settings.training.min_interval)
    offered, at = tx.fact("offered", [None, now])
    if offered == row.id and (
        outbox.pending(tx, kind="offer")
        or 0 <= now.since(Instant(*at)) < max(every, _OFFERED_AT_MOST_EVERY)
    ):
        return
    mail.supersede(home, tx, hub, "offer")
    records, last = tx.get(schema.runs, id=row.details["run"]).records, outbox.last_sequence(tx)
    runs_left = ledger.most_runs_left(tx, settings.privacy) + 1
    size = terms.largest_upload_bytes(tx.fact("secure"), layout_of(tx).parameters)
    mail.queue(home, tx, hub, Offer(last, records, runs_left, _seconds_to_send(home, tx, size)))
    tx.set_fact("offered", [row.id, now])


def _seconds_to_send(home: Home, tx: Transaction, size: float) -> float | None:
    """From the start of a contact, and None with no window in sight."""
    orders, began = home.orders.read().orders, None
    for window in islice(windows.usable(windows.sources(tx), orders), _WINDOWS_FORESEEN):
        start = max(window.start, orders.anchor.wall)
        began = start if began is None else began
        room = windows.USUAL_GOODPUT * windows.capacity(window, orders)
        ends = min(window.end, start + DAY)
        if size <= room or math.isinf(window.end):
            return start - began + (ends - start) * size / max(room, 1.0)
        size -= room
    return began and ends - began


def _mask(home: Home, tx: Transaction, hub: Row, row: Row, descriptor: Descriptor) -> None:
    """The mark on the round and the masked update are one transaction."""
    tx.set_fact("invitation", None)
    round_ = Round.of(descriptor)
    if home.identity.public not in round_.keys:  # They were rotated since the invitation.
        return
    update = messages.decode(Update, tx.blob(row.plain_id))
    change, tier = np.frombuffer(update.payload, "<f4"), update.tier
    if kept := updates.residual(tx):
        change, tier = change + kept.values, strictest_tier([tier, kept.tier])
    step = descriptor.step / terms.weight(update.records, descriptor)
    integers = uplink.round_to(change, step).clip(-round_.reach, round_.reach)
    left_out = change - integers.astype(np.float32) * np.float32(step)
    updates.keep_residual(tx, updates.Residual(left_out, tier.value))

    payload, masking = protocol.mask(round_, home.identity, integers, home.random_bytes)
    tx.put(schema.descriptors, digest=round_.digest)
    update = update._replace(tier=tier, step=step)
    masked = update._replace(step=descriptor.step, payload=payload, masking=masking)
    plain = update._replace(payload=planes.pack(integers))
    updates.fill(home, tx, hub, row, masked, plain, descriptor.number)
    mail.supersede(home, tx, hub, "offer")
    home.log(tx, "secure", f"update {row.id} was masked for round {descriptor.number}")


def _answer(home: Home, tx: Transaction, hub: Row, roll: Roll) -> None:
    """Shares for two sets of uploaders could add up to one member's masks, so the first binds."""
    # With their summaries, since a member that was restored from a copy may have masked twice.
    number, uploaders = roll.descriptor.number, [[w.seat, w.summary] for w in roll.witnesses]
    try:
        round_ = _read(tx, roll.descriptor)
        earlier = tx.find(schema.descriptors, digest=round_.digest)
        if earlier and earlier.uploaders not in (None, uploaders):
            raise BadInput("it names a second set of uploaders")
        released = protocol.release(round_, openers(home.identity).values(), roll.witnesses)
    except BadInput as fault:
        raise BadInput(f"no shares are released for round {number}, because {fault}") from None
    tx.put(schema.descriptors, digest=round_.digest, uploaders=uploaders)
    if (invited := tx.fact("invitation")) and invited[0] == messages.encode(roll.descriptor):
        tx.set_fact("invitation", None)
    mail.queue(home, tx, hub, Shares(round_.digest, released), {"round": number})
    home.log(tx, "secure", f"released shares for the {len(uploaders)} uploaders of round {number}")
