"""A training run, from its charge to its update in the outbox.

A run is a generator that yields after each step, so that a simulation can let time pass there.
Abandoned at any yield, as by a crash, it resumes from its checkpoint.
"""

import math
from collections.abc import Callable, Generator
from itertools import islice
from typing import Any

import numpy as np

from edge_agent.agent import foresight, planner, updates
from edge_agent.codec import uplink
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput, Refused
from edge_agent.learning import Learner, Stock
from edge_agent.node import disk, hooks, versions, windows
from edge_agent.node.home import Home, is_secure, require_agent, require_fleet
from edge_agent.node.messages import SHORT_HASH_BYTES, Update
from edge_agent.privacy import ledger
from edge_agent.tiers import Tier, strictest_tier
from edge_agent.worker import charging
from scheduler.emcon import Orders
from store import models, outbox, schema
from store.models import Slot
from store.transaction import Row, Transaction
lazy from edge_agent.secure import terms

_CHECKPOINT_SECONDS = 15.0
_LOOK_AROUND_SECONDS = 1.0
# Of a window's bytes; the rest is for headers, repair and the model that comes down.
_PAYLOAD_SHARE = 0.7
_FIXED_BYTES = 400


def train(
    home: Home, make_learner: Callable[[], Learner], *, planned: bool
) -> Generator[None, None, dict[str, Any] | None]:
    """Finish the run in progress, or make one. A planned run may stop early, and returns None."""
    began = home.clock().uptime
    with home.read() as tx:
        require_agent(tx)
        require_fleet(tx)
        if halted := tx.fact("halted"):
            raise Refused(f"the hub has stopped this agent's training: {halted}")
        resuming = Slot.TRAINING in models.numbers(tx)
        blocks = [] if resuming else _blocks(home, tx, planned)
    if _lacks_room(home, planned) or _is_vetoed(home, planned):
        return None
    home.database.check()
    learner = make_learner()
    if not resuming:
        learner.examine([Stock.of(home.paths.records, block) for block in blocks])
        charging.open_run(home, blocks)
    while True:
        ended, report = yield from _descend(home, learner, began, planned)
        if ended:
            return report
        began = home.clock().uptime


def to_the_end(steps: Generator[None, None, Any]) -> Any:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def _blocks(home: Home, tx: Transaction, planned: bool) -> list[Row]:
    live = ledger.live_blocks(tx, home.settings(tx).privacy)
    if not live and tx.find(schema.runs):
        raise Refused("no record here has privacy budget left; add new data to go on learning")
    if not live:
        raise BadInput("there are no records to train on; add some with `edge-agent data add`")
    return (list(planner.due_blocks(home, tx)) or live) if planned else live


def _descend(
    home: Home, learner: Learner, began: float, planned: bool
) -> Generator[None, None, tuple[bool, dict[str, Any] | None]]:
    """Returns whether to end here; if not, the run has moved to a newer version."""
    with home.write() as tx:
        _restart_if_wanted(home, tx)
        run = _running(tx)
        base = models.held_in(tx, Slot.TRAINING)
        weights, saved = versions.load(tx, base).weights(), models.progress(tx)
        tier = strictest_tier([run.tier, *foresight.move_ahead(tx, weights)])
        tx.update(schema.runs, {"id": run.id}, tier=tier)
        rates = [
            (Stock.of(home.paths.records, block), charge.sample_rate)
            for charge in tx.all(schema.charges, run_id=run.id)
            if (block := tx.get(schema.blocks, id=charge.block_id)).file and block.records
        ]
        if not rates:
            updates.abandon_run(home, tx, "its records were removed")
    if not rates:
        raise Refused("the interrupted run's records were removed, so it was abandoned")
    progress = np.zeros(len(weights), "<f4") if saved is None else np.frombuffer(saved, "<f4")
    descent = learner.descend(run, rates, weights, progress)
    del weights, saved, progress  # each is the size of the model

    first_step = saved_at = looked_at = home.clock().uptime
    for done in range(run.steps_done + 1, run.steps + 1):
        descent.step()
        yield
        now = home.clock().uptime
        if done == run.steps or now - looked_at < _LOOK_AROUND_SECONDS:
            continue
        looked_at = now
        with home.read() as tx:
            _running(tx)
            paused, outdated = planned and tx.fact("paused"), _should_restart(home, tx)
            cramped = disk.shortage(home, tx)
        if paused or cramped or outdated or now - saved_at >= _CHECKPOINT_SECONDS:
            with home.write() as tx:
                _running(tx)
                models.point(
                    tx, Slot.TRAINING, base.number, descent.change().astype("<f4").tobytes()
                )
                tx.update(
                    schema.runs, {"id": run.id}, steps_done=done, seconds=run.seconds + now - began
                )
            saved_at = home.clock().uptime
            if paused or _lacks_room(home, planned) or _is_vetoed(home, planned):
                return True, None
            if outdated:
                return False, None

    change = descent.change()
    train_seconds = home.clock().uptime - first_step
    del descent
    report = _finish(home, run, base, change, began)
    return True, report | {"steps": run.steps, "train_seconds": train_seconds}


def _finish(home: Home, run: Row, base: Row, change: Floats, began: float) -> dict[str, Any]:
    """The update, its residual and the end of the checkpoint are one transaction."""
    orders = home.orders.read().orders
    with home.write() as tx:
        settings, tier = home.settings(tx), Tier(_running(tx).tier)
        charged = ledger.blocks_charged(tx, run.id)
        epsilon = max(block.epsilon_spent for block in tx.all(schema.blocks, id=charged))
        runs_left = ledger.most_runs_left(tx, settings.privacy)
        update = Update(
            sequence=0,
            parent=b"",
            base_version=base.number,
            base_digest=base.digest[:SHORT_HASH_BYTES],
            tier=tier,
            epsilon=float(np.float32(epsilon)),
            records=run.records,
            runs_left=runs_left,
            step=1.0,
            payload=b"",
        )
        if is_secure(tx):
            update = update._replace(payload=change.astype("<f4").tobytes())
            size = terms.upload_bytes(tx.fact("secure"), len(change))
            training = terms.training_digest(tx.fact("run_policy"))
            number = updates.queue_unmasked(home, tx, run.id, update, size, training)
        else:
            step, payload = _quantise(home, tx, run, change, tier, orders)
            number = updates.queue(home, tx, run.id, update._replace(step=step, payload=payload))
        row = tx.get(schema.outbox, id=number)
        models.clear(tx, Slot.TRAINING)
        seconds = run.seconds + home.clock().uptime - began
        tx.update(
            schema.runs, {"id": run.id}, state="finished", steps_done=run.steps, seconds=seconds
        )
        home.log(tx, "train", f"run {run.id} finished as update {row.id}, {row.bytes:,} bytes")
        waiting = len(outbox.pending(tx, kind="update"))
    return {
        "update": row.id,
        "bytes": row.bytes,
        "base_version": base.number,
        "records": run.records,
        "expected_batch": run.expected_batch,
        "noise_multiplier": run.noise_multiplier,
        "learning_rate": run.learning_rate,
        "epsilon_spent": epsilon,
        "runs_left": runs_left,
        "updates_waiting": waiting,
    }


def _quantise(
    home: Home, tx: Transaction, run: Row, change: Floats, tier: Tier, orders: Orders
) -> tuple[float, bytes]:
    carried = 0
    if kept := updates.residual(tx):
        change, carried = change + kept.values, kept.updates
    coming = windows.usable(windows.sources(tx), orders)
    # The better of the next two, since the first may be the tail of one that is closing.
    room = max((windows.capacity(each, orders) for each in islice(coming, 2)), default=math.inf)
    room = _PAYLOAD_SHARE * room - _FIXED_BYTES
    multiple = uplink.step_multiple(home.settings(tx).codec.uplink_step, len(change), carried)
    quantised = uplink.quantise(change, released_noise(run), multiple, room)
    updates.keep_residual(tx, updates.Residual(quantised.residual, tier.value, carried + 1))
    return float(np.float32(quantised.step)), quantised.payload


def released_noise(run: Row) -> float:
    """The standard deviation of the noise in each value of a run's change."""
    each_step = run.learning_rate * run.noise_multiplier * run.clip_norm / run.expected_batch
    kept = 1 / (1 + run.learning_rate * run.proximal_mu)
    steps = range(1, run.steps - run.steps_discarded + 1)
    return float(each_step * math.sqrt(sum(kept ** (2 * age) for age in steps)))


def _running(tx: Transaction) -> Row:
    if (run := tx.find(schema.runs, state="running")) is None:
        raise Refused("the run was abandoned; `edge-agent log` says why")
    return run


def _should_restart(home: Home, tx: Transaction) -> bool:
    held = models.numbers(tx)
    wanted = home.settings(tx).training.on_new_model == "restart"
    return wanted and held.get(Slot.TRAINING) != held[Slot.GLOBAL]


def _restart_if_wanted(home: Home, tx: Transaction) -> None:
    """Spend the steps that are left on the new version. The charge stands, and is not repeated."""
    if _should_restart(home, tx):
        run, base = _running(tx), models.newest(tx).number
        tx.update(schema.runs, {"id": run.id}, steps_discarded=run.steps_done)
        charged = ledger.blocks_charged(tx, run.id)
        tx.update(schema.blocks, {"id": charged}, trained_on=base)
        models.point(tx, Slot.TRAINING, base)
        home.log(tx, "train", f"run {run.id} restarted on version {base}")


def _lacks_room(home: Home, planned: bool) -> bool:
    with home.read() as tx:
        disk.make_room(home, disk.reserve(home, tx))
        shortage = disk.shortage(home, tx)
    if shortage and not planned:
        raise Refused(f"training {shortage}; make room, and nothing is lost")
    return bool(shortage)


def _is_vetoed(home: Home, planned: bool) -> bool:
    with home.read() as tx:
        command, earlier = home.settings(tx).resources.veto_command, tx.fact("veto")
    reason = hooks.run(home, command) if command else None
    if reason or earlier:
        with home.write() as tx:
            tx.set_fact("veto", reason and [home.clock(), reason])
            if not earlier:
                home.log(tx, "train", f"vetoed by resources.veto_command: {reason}")
    if reason and not planned:
        raise Refused(f"resources.veto_command forbids training now: {reason}")
    return bool(reason)
