"""Where a member stands in its secure rounds, so that a fault can wait for each stage."""

from enum import StrEnum

from edge_agent.secure import cohorts
from edge_agent.simulator.station import Station
from store import outbox, schema


class Stage(StrEnum):
    """Rounds overlap, so a member can be in several at once."""

    OFFERING = "offering"
    INVITED = "invited"
    UPLOADING = "uploading"
    SEATED = "seated"
    CALLED = "called"
    SHARING = "sharing"
    SUMMING = "summing"


def stages_of(member: Station) -> set[Stage]:
    with member.host.home.read() as tx:
        waiting = {_stage_of(row.kind, row.sequence) for row in outbox.pending(tx)}
    stages = {stage for stage in waiting if stage}
    with member.hub.home.read() as tx:
        for seat in tx.all(schema.seats, peer_id=member.node_id):
            cohort = cohorts.Cohort.of(tx, tx.get(schema.cohorts, id=seat.cohort_id))
            if cohort.row.phase == cohorts.Phase.COLLECTING:
                if seat.update_id or seat.told:
                    stages.add(Stage.SEATED if seat.update_id else Stage.INVITED)
            elif cohort.can_unmask:
                stages.add(Stage.SUMMING)
            elif seat.told and seat.shares is None:
                stages.add(Stage.CALLED)
    return stages


def _stage_of(kind: str, sequence: int | None) -> Stage | None:
    if kind == "update" and sequence:
        return Stage.UPLOADING
    return {"offer": Stage.OFFERING, "shares": Stage.SHARING}.get(kind)
