"""When a round closes, and how much each agent weighs in it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

from edge_agent.hub import schedules
from edge_agent.hub.intake import BUFFERED
from edge_agent.node.home import is_relay
from edge_agent.rates import USUAL_AGENTS
from edge_agent.settings import Aggregation, Settings
from edge_agent.wording import count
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
_SIZE_NOTICED = 1.5
_TAPERED_SHARE = 0.3  # of a record's runs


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

    @property
    def agents(self) -> int:
        """How many are active, with those behind relays."""
        return sum(map(seats, self.active))

    def records(self) -> dict[bytes, float]:
        return capped_records(self.active, self.updates)

    def weights(self, settings: Aggregation) -> dict[bytes, float]:
        """Each active member's share of the fleet: by its agents, or by its capped record count.

        A relay whose sums hold a part of its agents gets that part of its share.
        """
        equal = {member.peer_id: float(seats(member)) for member in self.active}
        whole = equal if settings.weights == "equal" else self.records()
        total = sum(whole.values())
        shares = {peer_id: weight / total for peer_id, weight in whole.items()}
        summed = records_by_member(update for update in self.updates if update.agents)
        for member in self.active:
            if member.peer_id in summed and member.records:
                shares[member.peer_id] *= min(1.0, summed[member.peer_id] / member.records)
        return shares


def seats(member: Row) -> int:
    """How many agents a member counts for: one, unless it is a relay."""
    return int(min(member.speaks_for or 1, member.agents or 1))


def agents_in(updates: Iterable[Row]) -> int:
    """How many agents these are from. Two sums from one relay may be of the same agents."""
    most: Counter[bytes] = Counter()
    for update in updates:
        most[update.peer_id] = max(most[update.peer_id], update.agents or 1)
    return most.total()


def records_by_member(updates: Iterable[Row]) -> Counter[bytes]:
    records: Counter[bytes] = Counter()
    for update in updates:
        records[update.peer_id] += update.records
    return records


def capped_records(members: Sequence[Row], updates: Iterable[Row]) -> dict[bytes, float]:
    """What each member claims, up to a few times the median agent's for each of its agents."""
    claimed = {member.peer_id: member.records for member in members}
    for update in updates:
        if not update.agents or not claimed[update.peer_id]:
            claimed[update.peer_id] = max(update.records, claimed[update.peer_id] or 0)
    size = {member.peer_id: seats(member) for member in members}
    # A relay has one say in the median, or a large one could set its own cap.
    usual = median_low(records / size[peer] for peer, records in claimed.items() if records)
    return {
        peer: min(records or usual, _MOST_WEIGHT * usual * size[peer])
        for peer, records in claimed.items()
    }


def in_force(tx: Transaction, settings: Aggregation) -> Aggregation:
    """In a fleet with no agents to spare, each distrusted one is one that the rule tolerates."""
    if settings.rule == "mean":
        return settings
    members = enrolled(tx)
    trusted = sum(member.distrusted_at is None for member in members)
    for _ in range(len(members) - trusted):
        if trusted < settings.fewest_agents:
            fewer = (
                {"tolerate": settings.tolerate - 1} if settings.tolerate > 1 else {"rule": "mean"}
            )
            settings = settings.model_copy(update=fewer)
    return settings


def current(tx: Transaction, settings: Aggregation, now: Instant) -> Round:
    updates, settings = tx.all(schema.updates, state=BUFFERED), in_force(tx, settings)
    if not updates and settings.rule == "mean":
        return Round((), (), math.inf, "waits for a first update")
    contributors = {update.peer_id for update in updates}
    active = active_members(tx, settings, now, contributors)
    if len(contributors) < settings.fewest_agents:
        return Round(updates, active, math.inf, _shortfall(settings, len(contributors), active))
    synchronous, agents = settings.rounds == "synchronous", sum(map(seats, active))
    absent = [member for member in active if member.peer_id not in contributors]
    missing = sum(map(seats, absent))
    if not synchronous:
        missing = min(missing, settings.buffer - agents_in(updates))
    if missing <= 0:
        state = "is full, and waits for the uplink" if is_relay(tx) else "is full"
        return Round(updates, active, now.wall, state)

    opened = now.wall - now.since(Instant(*updates[0].received))
    deadline = opened + settings.max_wait
    last_chance = max(
        (_chance_to_answer(tx, member, opened, now.wall) or deadline)
        if synchronous
        else schedules.next_chance(member, opened, deadline)
        for member in absent
    )
    return Round(updates, active, last_chance, f"waits for {missing} more of {agents} agents")


def taper(tx: Transaction, closing: Round, settings: Settings, now: Instant) -> float:
    """The share of its updates that the hub takes, which falls as the fleet's budgets run out.

    The last noise is then the smallest, and the last few agents with budget cannot pull the model
    towards their own classes. Agents long spent are forgotten, so those with new data go on.
    """
    left = mean_runs_left(tx, closing, settings, now, spent=1)
    return min(1.0, left / (_TAPERED_SHARE * settings.privacy.runs_per_record))


def mean_runs_left(
    tx: Transaction, closing: Round, settings: Settings, now: Instant, *, spent: int
) -> float:
    """Over the agents not yet forgotten. `spent` runs are given back to the round's own."""
    contributors, members = {update.peer_id for update in closing.updates}, enrolled(tx)
    remembered = _ABSENCES_REMEMBERED * rhythm(members, settings.aggregation)
    counted = [
        member
        for member in members
        if member.distrusted_at is None
        and (
            member.peer_id in contributors or now.since(Instant(*member.last_reported)) < remembered
        )
    ]
    most = settings.privacy.runs_per_record
    left = [
        most
        if member.runs_left is None
        else min(most, member.runs_left + spent * (member.peer_id in contributors))
        for member in counted
    ]
    return fmean(left, list(map(seats, counted))) if counted else 0.0


def note_size(tx: Transaction, closing: Round) -> None:
    """Learning rates follow the fleet's size, but only its large changes: every agent is told."""
    reporting = sum(seats(member) for member in closing.active if member.updates_received)
    size, noted = max(USUAL_AGENTS, reporting), tx.fact("reporting_agents", USUAL_AGENTS)
    if not noted / _SIZE_NOTICED < size < noted * _SIZE_NOTICED:
        tx.set_fact("reporting_agents", size)


def freshness(cycles: float) -> float:
    return float(0.5 ** (cycles / HALF_LIFE_CYCLES))


def _chance_to_answer(tx: Transaction, member: Row, opened: float, now: float) -> float | None:
    """The end of the announced window in which an agent could answer the newest version."""
    if member.held_version != models.newest(tx).number:
        fetched = _end_of_next_window(member, opened)
        return fetched and _end_of_next_window(member, fetched)
    sent = tx.find(schema.outbox, peer_id=member.peer_id, kind="model", state=State.DELIVERED)
    # A receipt dated by a clock that was running ahead would hold the round until that date.
    fetched = sent.settled_at if sent and sent.settled_at <= now else opened
    return _end_of_next_window(member, max(opened, fetched))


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
    agents = count(missing, "more agent" if contributors else "agent")
    state = f"waits for {agents}, because {settings.requirement}"
    if len(active) < settings.fewest_agents:
        state += f"; the fleet has {len(active)} active, so enrol more or change aggregation.rule"
    return state


def enrolled(tx: Transaction) -> list[Row]:
    revoked = {peer.node_id for peer in tx.all(schema.peers, revoked=True)}
    return [member for member in tx.all(schema.members) if member.peer_id not in revoked]


def rhythm(members: Sequence[Row], settings: Aggregation) -> float:
    """How long an agent usually takes to report again."""
    gaps = [member.usual_gap for member in members if member.usual_gap is not None]
    return float(max(settings.max_wait, median_low(gaps or [0.0])))


def active_members(
    tx: Transaction, settings: Aggregation, now: Instant, contributors: set[bytes]
) -> list[Row]:
    """Agents that have budget left and have reported lately, by the fleet's own rhythm."""
    members = enrolled(tx)
    patience = _ABSENCES_FORGIVEN * rhythm(members, settings)
    return [
        member
        for member in members
        if member.peer_id in contributors
        or (
            member.runs_left != 0
            and member.distrusted_at is None
            and now.since(Instant(*member.last_reported)) < patience
        )
    ]
