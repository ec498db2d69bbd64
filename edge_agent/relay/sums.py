"""A relay's sums, one for each base version, from the buffer to the outcome that ends them.

A sum is open while its floats are in the store, and more can be added to it. Sealing rounds it
into one update in the outbox. Every step is one transaction that moves its agents' updates along
with it, so each is in exactly one sum and ends as that sum does.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from edge_agent.agent import updates
from edge_agent.codec import uplink
from edge_agent.codec.uplink import Floats
from edge_agent.hub import intake, rounds
from edge_agent.hub.screening import Sound
from edge_agent.node import messages
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES, Outcome, Relayed, Update
from edge_agent.tiers import Tier, strictest_tier
from edge_agent.wording import count
from store import schema
from store.transaction import Row, Transaction

MOST_OPEN = 10
# In multiples of the sum's root mean square. It adds 2% to the variance, so no error is carried.
_STEP = 0.5


def still_open(tx: Transaction) -> list[Row]:
    """Oldest base first."""
    found = (row for row in tx.all(schema.sums) if row.sequence is None)
    return sorted(found, key=lambda row: row.base_version)


def add(home: Home, tx: Transaction, sound: Sequence[Sound], mean: Floats, records: float) -> None:
    """Move updates of one base version out of the buffer. Their `mean` weighs `records`."""
    base, labels = sound[0].update.base_version, [_label(tx, each.update) for each in sound]
    if earlier := next((row for row in still_open(tx) if row.base_version == base), None):
        share = np.float32(records / (records + earlier.records))
        mean = share * mean + (1 - share) * _mean_of(tx, earlier)
        records += earlier.records
        labels.append((earlier.tier, earlier.epsilon))
    columns = {
        "records": records,
        "tier": strictest_tier(tier for tier, _ in labels).value,
        "epsilon": max(epsilon for _, epsilon in labels),
        "blob_id": tx.add_blob(mean.astype("<f4", copy=False).tobytes()),
    }
    if earlier:
        tx.update(schema.sums, {"id": earlier.id}, **columns)
        tx.drop_blob(earlier.blob_id)
    sum_id = earlier.id if earlier else tx.insert(schema.sums, base_version=base, **columns)
    for each in sound:
        intake.relay(tx, each.update, sum_id, norm=each.norm, variance=each.variance)
    for row in still_open(tx)[:-MOST_OPEN]:
        end(home, tx, row, "expired", f"its relay had sums for {MOST_OPEN} newer versions waiting")


def seal(home: Home, row: Row) -> int | None:
    """Returns the update's place in the outbox, unless the sum was ended meanwhile."""
    with home.read() as tx:
        if tx.find(schema.sums, id=row.id) is None:
            return None
        mean = _mean_of(tx, row)
    spread = float(np.linalg.norm(mean)) / np.sqrt(len(mean))
    quantised = uplink.quantise(mean, float(np.float32(spread)) or 1.0, _STEP, np.inf)
    with home.write() as tx:
        if tx.find(schema.sums, id=row.id) is None:
            return None
        agents = rounds.agents_in(tx.all(schema.updates, sum_id=row.id))
        fleet_agents, fleet_records, runs_left = tx.fact("relayed_fleet")
        base = tx.get(schema.versions, number=row.base_version)
        update = Update(
            sequence=0,
            parent=b"",
            base_version=base.number,
            base_digest=base.digest[:SHORT_HASH_BYTES],
            tier=Tier(row.tier),
            epsilon=row.epsilon,
            records=min(max(1, round(row.records)), messages.LARGEST_WHOLE),
            runs_left=runs_left,
            step=quantised.step,
            payload=quantised.payload,
            relayed=Relayed(agents, fleet_agents, min(fleet_records, messages.LARGEST_WHOLE)),
        )
        queued = tx.get(schema.outbox, id=updates.queue(home, tx, updates.NO_RUN, update))
        tx.update(schema.sums, {"id": row.id}, sequence=queued.sequence, blob_id=None)
        tx.drop_blob(row.blob_id)
        summed = f"{count(agents, 'agent')} on version {base.number}"
        home.log(tx, "relay", f"summed {summed} as update {queued.id}, {queued.bytes:,} bytes")
    return int(queued.id)


def learn(home: Home, tx: Transaction, outcomes: Iterable[Outcome]) -> None:
    for sequence, state, detail in outcomes:
        if (row := tx.find(schema.sums, sequence=sequence)) is None:
            continue
        if state == "counted":
            end(home, tx, row, state, "", counted_in=detail)
        else:
            # Passed on as it came, "forked" would retire the records of agents that did no wrong.
            state = "expired" if state == "expired" else "refused"
            end(home, tx, row, state, f"its relay's sum was {state}: {detail}")


def dropped(home: Home, tx: Transaction, bundle: Row) -> None:
    """The operator has taken a bundle out of the outbox."""
    if bundle.kind == "update" and (row := tx.find(schema.sums, sequence=bundle.sequence)):
        doubt = " after it had begun to leave, so it may have counted"
        reason = "its relay's sum was dropped" + doubt * bool(bundle.begun or bundle.reason)
        end(home, tx, row, "refused", reason)


def end(home: Home, tx: Transaction, row: Row, state: str, reason: str, **more: object) -> None:
    for update in tx.all(schema.updates, sum_id=row.id):
        intake.conclude(home, tx, update, state, reason, told=False, **more)
    tx.delete(schema.sums, id=row.id)
    tx.drop_blob(row.blob_id)


def _mean_of(tx: Transaction, row: Row) -> Floats:
    return np.frombuffer(tx.blob(row.blob_id), "<f4")


def _label(tx: Transaction, update: Row) -> tuple[str, float]:
    body = messages.decode(Update, tx.blob(update.blob_id))
    return body.tier, body.epsilon
