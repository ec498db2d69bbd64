"""When a round closes, and how much each agent weighs in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

from edge_agent.hub import schedules
from edge_agent.hub.intake import BUFFERED
from edge_agent.settings import Aggregation, Settings
from scheduler.clock import Instant
from scheduler.spans import without
from store import models, schema
from store.outbox import State
from store.transaction import Row, Transaction

HALF_LIFE_CYCLES = 3.0
OLDEST_CYCLES = 10.0
_MOST_WEIGHT = 3  # times the median agent's
_ABSENCES_FORGIVEN = 3
_ABSENCES_REMEMBERED = 30
_TAPERED_SHARE = 0.4  # of a record's runs


@dataclass(frozen=True)
class Round:
    """`closes_at` is infinite while the buffer is empty, or has too few agents for the rule."""

    updates: Sequence[Row]
    active: Sequence[Row]
    closes_at: float
    waits_for: str

    @property
    def is_short(self) -> bool:
        """Whether it holds updates that must wait for more agents, even if told to close."""
        return bool(self.updates) and math.isinf(self.closes_at)

    def weights(self, settings: Aggregation) -> dict[bytes, float]:
        """Each active agent's share of the fleet: equal, or by its capped record count."""
        if settings.weights == "equal":
            return {member.peer_id: 1 / len(self.active) for member in self.active}
        claimed = {member.peer_id: member.records for member in self.active}
        for update in self.updates:
            claimed[update.peer_id] = max(update.records, claimed[update.peer_id] or 0)
        usual = median_low(records for records in claimed.values() if records)
        capped = {peer: min(n or usual, _MOST_WEIGHT * usual) for peer, n in claimed.items()}
        total = sum(capped.values())
        return {peer: records / total for peer, records in capped.items()}


def current(tx: Transaction, settings: Aggregation, now: Instant) -> Round:
    updates = tx.all(schema.updates, state=BUFFERED)
    if not updates and settings.rule == "mean":
        return Round((), (), math.inf, "waits for a first update")
    contributors = {update.peer_id for update in updates}
    active = _active(tx, settings, now, contributors)
    if len(contributors) < settings.fewest_agents:
        return Round(updates, active, math.inf, _shortfall(settings, len(contributors), active))
    synchronous = settings.rounds == "synchronous"
    missing = (len(active) if synchronous else min(settings.buffer, len(active))) - len(
        contributors
    )
    if missing <= 0:
        return Round(updates, active, now.wall, "is full")

    opened = now.wall - now.since(Instant(*updates[0].received))
    deadline = opened + settings.max_wait
    absent = (member for member in active if member.peer_id not in contributors)
    last_chance = max(
        (_chance_to_answer(tx, member, opened) or deadline)
        if synchronous
        else schedules.next_chance(member, opened, deadline)
        for member in absent
    )
    return Round(updates, active, last_chance, f"waits for {missing} more of {len(active)} agents")


def taper(tx: Transaction, closing: Round, settings: Settings, now: Instant) -> float:
    """The share of its updates that the hub takes, which falls as the fleet's budgets run out.

    The last noise is then the smallest, and the last few agents with budget cannot pull the model
    towards their own classes. Agents long spent are forgotten, so those with new data go on.
    """
    contributors, most = (
        {update.peer_id for update in closing.updates},
        settings.privacy.runs_per_record,
    )
    members = _enrolled(tx)
    remembered = _ABSENCES_REMEMBERED * _rhythm(members, settings.aggregation)
    left = [
        most
        if member.runs_left is None
        else min(most, member.runs_left + (member.peer_id in contributors))
        for member in members
        if member.peer_id in contributors or now.since(Instant(*member.last_reported)) < remembered
    ]
    return min(1.0, fmean(left) / (_TAPERED_SHARE * most))


def freshness(cycles: float) -> float:
    return float(0.5 ** (cycles / HALF_LIFE_CYCLES))


def _chance_to_answer(tx: Transaction, member: Row, opened: float) -> float | None:
    """The end of the announced window in which an agent could answer the newest version."""
    if member.held_version != models.newest(tx).number:
        fetched = _end_of_next_window(member, opened)
        return fetched and _end_of_next_window(member, fetched)
    sent = tx.find(schema.outbox, peer_id=member.peer_id, kind="model", state=State.DELIVERED)
    return _end_of_next_window(member, max(opened, sent.settled_at) if sent else opened)


def _end_of_next_window(member: Row, after: float) -> float | None:
    """One that is open already may have been used, so only one that opens later counts."""
    for window in schedules.windows_of(member, after):
        if math.isinf(window.opened) or math.isinf(window.end):
            return None
        silences = schedules.silences_of(member, window.start, window.end)
        usable = list(without((window.start, window.end), silences))
        if usable and window.opened >= after:
            return usable[-1][1]
    return None


def _shortfall(settings: Aggregation, contributors: int, active: Sequence[Row]) -> str:
    missing = settings.fewest_agents - contributors
    agents = f"{missing}{' more' * (contributors > 0)} agent{'s' * (missing != 1)}"
    state = f"waits for {agents}, because {settings.requirement}"
    if len(active) < settings.fewest_agents:
        state += f"; the fleet has {len(active)} active, so enrol more or change aggregation.rule"
    return state


def _enrolled(tx: Transaction) -> list[Row]:
    revoked = {peer.node_id for peer in tx.all(schema.peers, revoked=True)}
    return [member for member in tx.all(schema.members) if member.peer_id not in revoked]


def _rhythm(members: Sequence[Row], settings: Aggregation) -> float:
    """How long an agent usually takes to report again."""
    gaps = [member.usual_gap for member in members if member.usual_gap is not None]
    return float(max(settings.max_wait, median_low(gaps or [0.0])))


def _active(
    tx: Transaction, settings: Aggregation, now: Instant, contributors: set[bytes]
) -> list[Row]:
    """Agents that have budget left and have reported lately, by the fleet's own rhythm."""
    members = _enrolled(tx)
    patience = _ABSENCES_FORGIVEN * _rhythm(members, settings)
    return [
        member
        for member in members
        if member.peer_id in contributors
        or (member.runs_left != 0 and now.since(Instant(*member.last_reported)) < patience)
    ]
