"""Unmasking a cohort's sum, which is then checked and published as any round is."""

import math

import numpy as np

from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.hub import aggregation, intake, rounds, screening
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.screening import Sound
from edge_agent.node import versions
from edge_agent.node.home import Home
from edge_agent.node.messages import Masking
from edge_agent.secure import cohorts, protocol, ring, rosters, terms
from edge_agent.secure.cohorts import Cohort, Phase
from edge_agent.secure.protocol import Round
from store import models, schema

# Members make up for this much by starting each run ahead by their own updates still in a round.
_FORESEEN_CYCLES = 2.0
_OUT_OF_RANGE = "its cohort's sum is past what honest members can reach, so one of them is faulty"


def close_round(home: Home, held_out: HeldOut | None, *, forced: bool) -> int | None:
    """Moves every round on, and unmasks one. The caller holds the work lock."""
    with home.write() as tx:
        rosters.advance(home, tx, forced=forced)
        unmasking = cohorts.open_cohorts(tx, phase=Phase.UNMASKING)
    if (cohort := next((each for each in unmasking if each.can_unmask), None)) is None:
        return None
    number = _publish(home, held_out, cohort)
    with home.write() as tx:
        rosters.advance(home, tx, forced=False)
    return number


def _publish(home: Home, held_out: HeldOut | None, cohort: Cohort) -> int | None:
    updates = list(cohort.uploads.values())
    with home.read() as tx:
        newest, parameters = models.newest(tx), versions.layout_of(tx).parameters
        bases = [tx.get(schema.versions, number=update.base_version) for update in updates]
        contributors = {update.peer_id for update in updates}
        active = rounds.active_members(
            tx, home.settings(tx).aggregation, home.clock(), contributors
        )
    try:
        if expiry := next(filter(None, (screening.expiry(base, newest) for base in bases)), None):
            raise BadInput(f"its cohort's sum holds an update that expired: {expiry}")
        mean = unmasked_mean(home, cohort, parameters)
    except BadInput as fault:
        with home.write() as tx:
            for update in Cohort.of(tx, cohort.row).uploads.values():
                intake.conclude(home, tx, update, "refused", str(fault))
        return None
    if mean is None:
        with home.write() as tx:
            tx.update(schema.cohorts, {"id": cohort.row.id}, tried=len(cohort.answers))
        return None
    # Each member is taken to have sent the mean. Its own update had √n times the mean's noise.
    norm = float(np.linalg.norm(mean)) * math.sqrt(len(updates))
    with home.write() as tx:
        tx.update(schema.updates, {"id": tuple(update.id for update in updates)}, norm=norm)
    sound = []
    for update, base in zip(updates, bases, strict=True):
        staleness = newest.cycle - base.cycle
        forgiven = 1 / rounds.freshness(min(staleness, _FORESEEN_CYCLES))
        sound.append(Sound(update, staleness, norm, 0.0, forgiven, mean))
    closing = rounds.Round(updates, active, home.clock().wall, "is full")
    return aggregation.publish_round(home, held_out, closing, sound)


def unmasked_mean(home: Home, cohort: Cohort, parameters: int) -> Floats | None:
    """None while too few of the shares are good."""
    descriptor, uploads = cohort.descriptor, cohort.uploads
    round_, total = Round.of(descriptor), np.zeros(parameters, np.uint16)
    for update in uploads.values():
        if (body := screening.stored(home, update)) is None:
            raise BadInput("an update was taken out of its cohort's sum")
        total += ring.unpack(body.payload, parameters, descriptor.bits)
    commitments = {s.place: Masking(*s.masking).commitments for s in cohort.seats if s.masking}
    if (summed := protocol.unmask(round_, total, commitments, cohort.answers)) is None:
        return None
    if np.abs(summed.astype(np.int32)).max() > len(uploads) * round_.reach:
        raise BadInput(_OUT_OF_RANGE)
    weight = sum(terms.weight(update.records, descriptor) for update in uploads.values())
    return summed.astype(np.float32) * np.float32(descriptor.step / weight)
