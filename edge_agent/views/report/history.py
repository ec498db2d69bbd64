"""All that the report shows, read in one transaction and cut down to what a page can draw."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from edge_agent.node.mail import KEPT_INBOX, identity_of
from edge_agent.views.fleet import MEASURES, fleet
from edge_agent.views.outlook import Outlook
from scheduler.units import DAY, HOUR, MINUTE
from store import fleet as questions
from store import outbox, schema
from store.transaction import Transaction

UPDATES_DRAWN = 40
ALERTS_LISTED = 200
_VERSIONS_BY_CLASS = 60
_LONGEST_PERIOD = 14 * DAY
_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 2 * HOUR)
_FEWEST_STEPS, _MOST_STEPS = 30, 180


@dataclass(frozen=True)
class Period:
    """Up to now, in whole steps. It is `cut` if the store has dropped older bundles."""

    start: float
    step: float
    steps: int
    cut: bool

    @property
    def end(self) -> float:
        return self.start + self.step * self.steps


@dataclass(frozen=True)
class Trace:
    """One agent's past. Bytes and contacts are by the period's steps."""

    received: Counter[int] = field(default_factory=Counter)
    delivered: Counter[int] = field(default_factory=Counter)
    contacts: set[int] = field(default_factory=set)
    measures: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class ClassHistory:
    name: str
    records: int
    scores: list[float | None]


@dataclass(frozen=True)
class History:
    name: str
    now: float
    status: dict[str, Any]
    runs_per_record: int
    measure: str | None
    held_out: int | None
    versions: Sequence[Any]
    class_versions: list[int]
    classes: list[ClassHistory]
    period: Period
    traces: dict[str, Trace]  # by fingerprint, since a revoked agent's name can be used again


def gather(outlook: Outlook) -> History:
    tx, status = outlook.tx, fleet(outlook, alerts=ALERTS_LISTED)
    versions = questions.scores(tx)
    class_versions = _spread([version.number for version in versions if version.by_class])
    founded = tx.get(schema.versions, number=versions[0].number).created_at
    period = _period(tx, founded, outlook.now)
    return History(
        name=tx.fact("name"),
        now=outlook.now,
        status=status,
        runs_per_record=outlook.home.settings(tx).privacy.runs_per_record,
        measure=tx.fact("measure"),
        held_out=tx.fact("holdout", {}).get("records"),
        versions=versions,
        class_versions=class_versions,
        classes=_classes(tx, class_versions),
        period=period,
        traces=_traces(tx, period),
    )


def _spread(numbers: list[int]) -> list[int]:
    """Evenly chosen, with the first and the last."""
    if len(numbers) <= _VERSIONS_BY_CLASS:
        return numbers
    gaps = _VERSIONS_BY_CLASS - 1
    return [numbers[place * (len(numbers) - 1) // gaps] for place in range(gaps + 1)]


def _classes(tx: Transaction, numbers: list[int]) -> list[ClassHistory]:
    listed = [version.class_scores for version in tx.all(schema.versions, number=tuple(numbers))]
    by_name = [{name: score for name, _, score in classes} for classes in listed]
    return [
        ClassHistory(str(name), records, [scores.get(name) for scores in by_name])
        for name, records, _ in (listed[-1] if listed else ())
    ]


def _period(tx: Transaction, founded: float, now: float) -> Period:
    wanted, whole_from = max(founded, now - _LONGEST_PERIOD), _whole_from(tx)
    start = min(now, max(wanted, whole_from))
    step = next(step for step in _STEPS if (now - start) / step < _MOST_STEPS)
    cut = whole_from > wanted
    # The step in which the record begins would look quieter than it was.
    first, last = int(start // step) + cut, int(now // step)
    steps = max(1 if cut else _FEWEST_STEPS, last + 1 - first)
    return Period((last + 1 - steps) * step, step, steps, cut)


def _whole_from(tx: Transaction) -> float:
    """The time since which neither the inbox nor the outbox has dropped an entry."""
    times = [0.0]
    for table, kept, column in (
        (schema.inbox, KEPT_INBOX, "received_at"),
        (schema.outbox, outbox.KEPT_HISTORY, "queued_at"),
    ):
        last = tx.find(table)
        if last and last.id > kept and (oldest := tx.find(table, id=last.id - kept + 1)):
            times.append(getattr(oldest, column))
    return max(times)


def _traces(tx: Transaction, period: Period) -> dict[str, Trace]:
    traces: defaultdict[bytes, Trace] = defaultdict(Trace)
    # A clock that was set back leaves entries in the future.
    within = range(period.steps)
    for peer_id, place, size in questions.received(tx, period.start, period.step):
        if place in within:
            traces[peer_id].received[place] = size
    for peer_id, place, size in questions.delivered(tx, period.start, period.step):
        if place in within:
            traces[peer_id].delivered[place] = size
    found = {}
    for peer in tx.all(schema.peers):
        fingerprint = identity_of(peer).fingerprint
        trace = found[fingerprint] = traces[peer.node_id]
        trace.contacts.update(trace.received, trace.delivered)
        if peer.last_contact_at and period.start <= peer.last_contact_at < period.end:
            trace.contacts.add(int((peer.last_contact_at - period.start) / period.step))
        measured = questions.latest_updates(tx, peer.node_id, UPDATES_DRAWN)
        for measure in MEASURES:
            trace.measures[measure] = [getattr(update, measure) for update in measured]
    return found
