"""A hub's secure rounds, and when each moves on. Nothing here reads a masked value.

collecting ─► unmasking ─► counted
     └────────────┴──────► failed
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from edge_agent.hub import intake
from edge_agent.node import messages
from edge_agent.node.messages import Descriptor
from edge_agent.secure import protocol
from scheduler.clock import Instant
from store import schema
from store.transaction import Row, Transaction

_UPLOAD_PATIENCE, _LONGEST_PATIENCE = 3, 10  # times the fleet's rhythm
_GRACE_SHARE = 1 / 48  # of `aggregation.max_wait`


class Phase(StrEnum):
    COLLECTING = "collecting"
    UNMASKING = "unmasking"
    COUNTED = "counted"
    FAILED = "failed"


OPEN = (Phase.COLLECTING, Phase.UNMASKING)
ENDED = (Phase.COUNTED, Phase.FAILED)


class Timing(NamedTuple):
    """`rhythm` is how long an agent usually takes to report again."""

    now: Instant
    max_wait: float
    rhythm: float

    def to_upload(self, member: Row) -> tuple[float, float]:
        """Seconds that a member needs to act on an invitation, and then for its upload to come."""
        if member.upload_seconds is None:
            trip = max(self.max_wait, member.usual_gap or 0.0)
            return 1.5 * trip, trip  # A courier may take it only on the visit after.
        grace = _GRACE_SHARE * self.max_wait
        return grace, grace + member.upload_seconds

    def is_too_slow(self, member: Row) -> bool:
        """Its cohort would have to wait for it in every round."""
        return self.to_upload(member)[1] > _UPLOAD_PATIENCE * self.rhythm

    def wall(self, then: Sequence[Any]) -> float:
        return self.now.wall - self.now.since(Instant(*then))


@dataclass(frozen=True)
class Cohort:
    """`taken` holds the updates that were given a seat, some of which may have ended since."""

    row: Row
    seats: Sequence[Row]
    taken: dict[int, Row]
    gaps: list[float]
    last_withdrawn: int | None

    @classmethod
    def of(cls, tx: Transaction, row: Row) -> Cohort:
        seats = tx.all(schema.seats, cohort_id=row.id)
        seated = (seat for seat in seats if seat.update_id is not None)
        taken = {seat.place: tx.get(schema.updates, id=seat.update_id) for seat in seated}
        withdrawn = tx.find(schema.versions, withdrawn=True)
        gaps = [tx.get(schema.members, peer_id=seat.peer_id).usual_gap or 0.0 for seat in seats]
        return cls(row, seats, taken, gaps, withdrawn and withdrawn.number)

    @cached_property
    def descriptor(self) -> Descriptor:
        return messages.decode(Descriptor, self.row.descriptor)

    @property
    def threshold(self) -> int:
        return protocol.threshold(len(self.seats))

    @property
    def uploads(self) -> dict[int, Row]:
        waiting = intake.BUFFERED, intake.AWAITED
        return {place: update for place, update in self.taken.items() if update.state in waiting}

    @property
    def answers(self) -> dict[int, list[bytes]]:
        return {seat.place: seat.shares for seat in self.seats if seat.shares is not None}

    @property
    def is_quorate(self) -> bool:
        return len(self.uploads) >= self.threshold

    @property
    def is_spoilt(self) -> bool:
        """Once the uploaders are fixed, none can be taken out of the sum."""
        return bool(self.row.phase == Phase.UNMASKING and self.uploads != self.taken)

    @property
    def is_outdated(self) -> bool:
        """Whether it invites updates from a version that has since been rolled back."""
        if self.row.phase != Phase.COLLECTING or self.last_withdrawn is None:
            return False
        return self.last_withdrawn >= self.descriptor.oldest_base

    @property
    def can_unmask(self) -> bool:
        """Whether enough shares are in, and more than when they last fell short."""
        stored = all(update.state == intake.BUFFERED for update in self.taken.values())
        return stored and len(self.answers) >= max(self.threshold, self.row.tried + 1)

    def moves_at(self, timing: Timing) -> float:
        """When it will be closed to uploads, unmasked or given up, if nothing more arrives."""
        longest = _LONGEST_PATIENCE * self.rhythm(timing)
        if self.row.phase == Phase.UNMASKING:
            if self.is_spoilt or self.can_unmask or self.row.tried == len(self.seats):
                return timing.now.wall
            return timing.wall(self.row.began) + longest
        if self.is_outdated or len(self.uploads) == len(self.seats):
            return timing.now.wall
        # Whoever was invited may already have spent an update on it.
        invited = (seat.told for seat in self.seats if seat.told and not seat.update_id)
        uploads_due = (timing.wall(at) + min(due, longest) for at, due in invited)
        return max([self._invites_until(timing), *uploads_due])

    def invitation(self, member: Row, timing: Timing) -> tuple[float, float] | None:
        """Seconds in which a member may begin an upload, and in which that would have arrived."""
        is_closed = self.is_outdated or timing.now.wall >= self._invites_until(timing)
        if is_closed or timing.is_too_slow(member):
            return None
        least, underway = timing.to_upload(member)
        planned = timing.wall(self.row.began) + timing.max_wait - timing.now.wall
        lasts = max(least, planned - underway)
        return lasts, lasts + underway

    def rhythm(self, timing: Timing) -> float:
        """How long it takes to hear from as many members as the threshold."""
        return max(timing.rhythm, sorted(self.gaps)[self.threshold - 1])

    def _invites_until(self, timing: Timing) -> float:
        wait = timing.max_wait if self.is_quorate else _UPLOAD_PATIENCE * self.rhythm(timing)
        return timing.wall(self.row.began) + wait


def open_cohorts(tx: Transaction, **where: object) -> list[Cohort]:
    return [Cohort.of(tx, row) for row in tx.all(schema.cohorts, **({"phase": OPEN} | where))]
