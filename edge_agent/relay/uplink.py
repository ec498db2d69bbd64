"""A relay's round. It closes when its sum can leave, so that a thin uplink carries few of them."""

import math
from collections import Counter
from collections.abc import Sequence

from edge_agent.agent.planner import MOST_WAITING_UPDATES
from edge_agent.errors import Refused
from edge_agent.hub import combining, intake, judging, rounds
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.screening import Sound
from edge_agent.node import versions, windows
from edge_agent.node.home import Home
from edge_agent.relay import sums
from edge_agent.settings import Aggregation
from scheduler.clock import Instant
from scheduler.emcon import Orders
from store import outbox, schema
from store.transaction import Row, Transaction

# Until an agent has this many waiting, they stay apart, so that revoking it can set them aside.
MOST_BUFFERED = 8
_LEAD_SECONDS = 60.0


def require_mean(settings: Aggregation) -> None:
    if settings.rule != "mean":
        raise Refused(
            f"a relay sums each base version apart, where {settings.rule} could have too few "
            "agents for its guarantee; leave aggregation.rule as mean, and set it on the top hub"
        )


def obstacle(tx: Transaction) -> str | None:
    """Why no sum may be put in the outbox, as a clause."""
    if tx.fact("halted"):
        return "the hub above took this relay for a restored copy"
    if len(outbox.pending(tx, kind="update")) >= MOST_WAITING_UPDATES:
        return "earlier sums are still in the outbox"
    return None


def due_at(home: Home, tx: Transaction, orders: Orders) -> float:
    now = orders.anchor
    current = rounds.current(tx, home.settings(tx).aggregation, now)
    return now.wall if _is_crowded(current.updates) else _leaves_at(tx, current, orders)


def pass_up(home: Home, held_out: HeldOut | None, *, forced: bool) -> list[int]:
    """Returns what it put in the outbox. The caller holds the work lock."""
    if home.guest:  # Its host can write the store, and so make it look like a relay.
        raise Refused("an attested hub cannot act as a relay, which stores sums in the clear")
    orders = home.orders.read().orders
    with home.read() as tx:
        settings = home.settings(tx).aggregation
        require_mean(settings)
        closing = rounds.current(tx, settings, orders.anchor)
        leaving = (
            not obstacle(tx) if forced else _leaves_at(tx, closing, orders) <= orders.anchor.wall
        )
    if closing.updates and (leaving or _is_crowded(closing.updates)):
        _add_up(home, *judging.admit(home, held_out, closing))
    with home.read() as tx:
        ready = sums.still_open(tx) if leaving else []
    return [queued for row in ready if (queued := sums.seal(home, row))]


def _add_up(home: Home, closing: rounds.Round, sound: Sequence[Sound]) -> None:
    """Clipped and weighted as a hub would. Only the top hub can tell how stale each base is."""
    if not sound:
        return
    with home.read() as tx:
        settings, parameters = home.settings(tx), versions.layout_of(tx).parameters
        runs_left = math.ceil(rounds.mean_runs_left(tx, closing, settings, home.clock(), spent=0))
    longest = combining.longest_norm(home, settings, sound, parameters)
    shares, fleet_records = closing.weights(settings.aggregation), sum(closing.records().values())
    own_records = rounds.records_by_member(each.update for each in sound)
    for base in sorted({each.update.base_version for each in sound}):
        group = [each for each in sound if each.update.base_version == base]
        weights = {
            peer_id: shares[peer_id] * records / own_records[peer_id]
            for peer_id, records in rounds.records_by_member(each.update for each in group).items()
        }
        share = sum(weights.values())
        within = {peer_id: weight / share for peer_id, weight in weights.items()}
        mean, _ = combining.combine(home, settings.aggregation, group, within, longest, parameters)
        with home.write() as tx:
            states = {tx.get(schema.updates, id=each.update.id).state for each in group}
            if states != {intake.BUFFERED}:
                continue  # An agent was revoked meanwhile; the rest are still due without it.
            sums.add(home, tx, group, mean, share * fleet_records)
            tx.set_fact("relayed_fleet", [closing.agents, round(fleet_records), runs_left])


def _leaves_at(tx: Transaction, current: rounds.Round, orders: Orders) -> float:
    now, waiting = orders.anchor, sums.still_open(tx)
    if obstacle(tx) or not (waiting or current.updates):
        return math.inf
    if (window := next(windows.usable(windows.sources(tx), orders), None)) is None:
        return math.inf
    earliest = window.start - _LEAD_SECONDS
    if waiting:
        return earliest
    # What came before a window opens goes in it, whether or not the round is full.
    arrived = now.wall - now.since(Instant(*current.updates[0].received))
    cutoffs = (at for at in (window.opened - _LEAD_SECONDS, window.opened) if at >= arrived)
    return max(earliest, min(current.closes_at, next(cutoffs, math.inf)))


def _is_crowded(buffered: Sequence[Row]) -> bool:
    return max(Counter(update.peer_id for update in buffered).values(), default=0) >= MOST_BUFFERED
