"""Whether a run is wanted, and when. No link, however good or bad, may burn the budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from edge_agent.node import disk, windows
from edge_agent.node.home import Home, is_secure
from edge_agent.privacy import ledger
from scheduler.clock import EARLIEST_PLAUSIBLE, Instant
from scheduler.emcon import Orders
from scheduler.plan import plan_run
from scheduler.times import format_time
from store import models, outbox, schema
from store.transaction import Row, Transaction

MOST_WAITING_UPDATES = 2
_RUNS_TIMED = 3
_ROUNDS_IN_STEP, _MOST_DOUBLINGS = 3, 6


@dataclass(frozen=True)
class Plan:
    """`start` is infinite where no run is wanted. `reason` completes "Training ..."."""

    start: float
    reason: str


def due_blocks(home: Home, tx: Transaction) -> Iterator[Row]:
    """Blocks that have budget, and have not yet been trained on the newest version."""
    base, privacy = models.newest(tx).number, home.settings(tx).privacy
    for block in reversed(tx.all(schema.blocks)):
        if block.trained_on != base and ledger.runs_left(block, privacy):
            yield block


def run_seconds(tx: Transaction, steps: int) -> float | None:
    """The longest of the recent runs, or longer if a run now has more steps."""
    recent = tx.latest(schema.runs, _RUNS_TIMED, state="finished")
    return max((run.seconds * max(1.0, steps / run.steps) for run in recent), default=None)


def plan(home: Home, tx: Transaction, orders: Orders) -> Plan:
    now = orders.anchor
    if reason := _obstacle(home, tx) or disk.shortage(home, tx):
        return Plan(math.inf, reason)
    settings = home.settings(tx)
    if veto := tx.fact("veto"):
        wait = settings.resources.veto_retry - _age(Instant(*veto[0]), now)
        if wait > 0:
            return Plan(now.wall + wait, f"is vetoed by resources.veto_command: {veto[1]}")
    last = tx.find(schema.runs)
    if last and last.state == "running":
        return Plan(now.wall, f"is at step {last.steps_done} of {last.steps}")

    interval = settings.training.min_interval * 2 ** _fruitless_rounds(tx)
    wait = interval - _age(Instant(*last.started), now) if last else 0.0
    usable = ((window.start, window.end) for window in windows.usable(windows.sources(tx), orders))
    planned = plan_run(now.wall + max(0.0, wait), run_seconds(tx, settings.training.steps), usable)
    when = "is due now" if planned.start <= now.wall else f"starts at {format_time(planned.start)}"
    return Plan(planned.start, when)


def _fruitless_rounds(tx: Transaction) -> int:
    """Uploads since one last counted, past the few usually under way. Each has spent a run."""
    if not is_secure(tx):
        return 0
    last = outbox.last_sequence(tx)
    oldest = last - _ROUNDS_IN_STEP - _MOST_DOUBLINGS
    recent = tx.all(schema.outbox, sequence=tuple(range(oldest + 1, last + 1)))
    since_success = takewhile(lambda row: row.state != outbox.State.COUNTED, reversed(recent))
    return max(0, sum(bool(row.settled_at) for row in since_success) - _ROUNDS_IN_STEP)


def _age(then: Instant, now: Instant) -> float:
    """Where a wrong clock hides it, long ago: or a platform with short boots would never train."""
    hidden = then.boot != now.boot and not EARLIEST_PLAUSIBLE <= then.wall <= now.wall
    return math.inf if hidden else now.since(then)


def _obstacle(home: Home, tx: Transaction) -> str | None:
    if home.database.fault():
        return "is stopped, since the database is damaged"
    if tx.fact("layout") is None or tx.get(schema.peers, node_id=tx.fact("hub_id")).revoked:
        return "waits for a grant"
    if halted := tx.fact("halted"):
        return f"is stopped by the hub: {halted}"
    if tx.fact("paused"):
        return "is paused"
    if models.Slot.TRAINING in models.numbers(tx):
        return None
    if not any(due_blocks(home, tx)):
        privacy = home.settings(tx).privacy
        if any(ledger.runs_left(block, privacy) for block in reversed(tx.all(schema.blocks))):
            return "waits for a new model or new data"
        return "waits for new data" + (": no budget is left" if tx.find(schema.runs) else "")
    # A secure round takes one update from each member, so a second would only grow stale.
    if len(outbox.pending(tx, kind="update")) >= (1 if is_secure(tx) else MOST_WAITING_UPDATES):
        return "waits for an update to leave the outbox"
    return None
