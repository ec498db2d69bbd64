"""A secure hub's mail: offers, uploads and shares come in; invitations and rolls go out."""

import math

from edge_agent.errors import BadInput
from edge_agent.hub import intake
from edge_agent.hub.role import HubRole
from edge_agent.node import mail
from edge_agent.node.home import Home
from edge_agent.node.messages import (
    Descriptor,
    Invitation,
    Masking,
    Message,
    Offer,
    Roll,
    Shares,
    Update,
    decode,
)
from edge_agent.node.versions import layout_of
from edge_agent.secure import cohorts, protocol, ring, rosters
from edge_agent.secure.cohorts import Cohort, Phase
from edge_agent.secure.protocol import Round
from scheduler.emcon import Orders
from store import schema
from store.transaction import Row, Transaction
from transport.bundle import HPKE_BYTES


class SecureHubRole(HubRole):
    def accept(self, tx: Transaction, peer: Row, message: Message) -> None:
        match message:
            case Update():
                _take_upload(self._home, tx, peer, message)
            case Offer():
                _take_offer(self._home, tx, peer, message)
            case Shares():
                _take_shares(tx, peer, message)
            case _:
                super().accept(tx, peer, message)

    def prepare(self, tx: Transaction, peer: Row) -> None:
        super().prepare(tx, peer)
        for seat in tx.all(schema.seats, peer_id=peer.node_id):
            if seat.told is None:
                _tell(self._home, tx, peer, seat)

    def round_at(self, tx: Transaction, orders: Orders) -> float:
        if rosters.due_rosters(self._home, tx):
            return orders.anchor.wall
        timing = rosters.timing(self._home, tx)._replace(now=orders.anchor)
        return min((each.moves_at(timing) for each in cohorts.open_cohorts(tx)), default=math.inf)


def _tell(home: Home, tx: Transaction, peer: Row, seat: Row) -> None:
    cohort = Cohort.of(tx, tx.get(schema.cohorts, id=seat.cohort_id))
    member, timing = tx.get(schema.members, peer_id=peer.node_id), rosters.timing(home, tx)
    message: Message
    if cohort.row.phase == Phase.UNMASKING:
        uploaded = (each for each in cohort.seats if each.masking)
        witnesses = [protocol.witness(s.place, Masking(*s.masking), seat.place) for s in uploaded]
        message, due = Roll(cohort.descriptor, witnesses), cohort.rhythm(timing)
    elif member.runs_left is not None and (seconds := cohort.invitation(member, timing)):
        mail.supersede(home, tx, peer, "invitation")
        message, due = Invitation(cohort.descriptor, seconds[0]), seconds[1]
    else:
        return
    mail.queue(home, tx, peer, message, {"round": seat.cohort_id, "updates": []})
    tx.update(schema.seats, _key(seat), told=[home.clock(), due])


def _take_offer(home: Home, tx: Transaction, peer: Row, offer: Offer) -> None:
    if tx.find(schema.updates, peer_id=peer.node_id, sequence=offer.last_sequence + 1):
        return  # That update has overtaken its offer.
    intake.note_report(home, tx, tx.get(schema.members, peer_id=peer.node_id))
    claims: dict[str, object] = {"records": offer.records, "runs_left": offer.runs_left}
    claims["upload_seconds"] = offer.upload_seconds
    tx.update(schema.members, {"peer_id": peer.node_id}, **claims)
    timing = rosters.timing(home, tx)
    for seat in tx.all(schema.seats, peer_id=peer.node_id):
        collecting = tx.find(schema.cohorts, id=seat.cohort_id, phase=Phase.COLLECTING)
        is_owed = seat.update_id is None if collecting else seat.shares is None
        # It is here, and its answer is overdue, so it is told again.
        if is_owed and seat.told and timing.wall(seat.told[0]) + seat.told[1] <= timing.now.wall:
            tx.update(schema.seats, _key(seat), told=None)


def _take_upload(home: Home, tx: Transaction, peer: Row, update: Update) -> None:
    """Its envelopes are kept apart from its values, which only the worker reads."""
    if (row := intake.take_update(home, tx, peer, update)) is None:
        return
    try:
        if update.masking is None:
            raise BadInput("it is not masked, and this fleet's rounds are secure")
        seat = _seat(tx, peer, update.masking.round, Phase.COLLECTING)
        if seat is None or seat.update_id:
            raise BadInput("it came after its round had closed, and stays masked")
        descriptor = decode(Descriptor, tx.get(schema.cohorts, id=seat.cohort_id).descriptor)
        size = ring.packed_size(layout_of(tx).parameters, descriptor.bits)
        if len(update.payload) != size + HPKE_BYTES * bool(update.confined):
            raise BadInput("its size does not fit its round")
        if update.base_version < descriptor.oldest_base:
            raise BadInput("its base is older than its round allows")
        protocol.check_upload(Round.of(descriptor), seat.place, update.masking)
    except BadInput as fault:
        intake.conclude(home, tx, row, "refused", str(fault), told=False)
    else:
        tx.update(schema.seats, _key(seat), update_id=row.id, masking=update.masking)


def _take_shares(tx: Transaction, peer: Row, shares: Shares) -> None:
    """Those past the threshold often come after the round has ended, which is no fault."""
    if (seat := _seat(tx, peer, shares.round, Phase.UNMASKING)) and seat.shares is None:
        tx.update(schema.seats, _key(seat), shares=shares.released)


def _seat(tx: Transaction, peer: Row, digest: bytes, phase: Phase) -> Row | None:
    cohort = tx.find(schema.cohorts, digest=digest, phase=phase)
    return cohort and tx.find(schema.seats, cohort_id=cohort.id, peer_id=peer.node_id)


def _key(seat: Row) -> dict[str, int]:
    return {"cohort_id": seat.cohort_id, "place": seat.place}
