"""A long past for a hub, written straight into its store."""

import math
import random

from scheduler.units import DAY, HOUR
from store import schema
from transport.identity import Identity


def add_agent(home, name, updates=(), **member):
    """Each update is the columns in which it differs from a counted one."""
    public, now = Identity.generate().public, home.clock()
    peer_id = public.node_id
    with home.write() as tx:
        tx.insert(schema.peers, node_id=peer_id, name=name, public_identity=public.to_bytes())
        usual = {"held_version": 0, "last_reported": now, "policy_serial": 0}
        tx.insert(schema.members, peer_id=peer_id, updates_received=len(updates), **usual | member)
        usual = {"peer_id": peer_id, "digest": b"", "parent": b"", "base_version": 0, "records": 9}
        usual |= {"received": now, "state": "counted", "reason": "", "told": True}
        usual |= dict.fromkeys(["norm", "variance", "cosine", "effect"])
        add(tx, schema.updates, [usual | {"sequence": n} | own for n, own in enumerate(updates, 1)])
    return peer_id


def add_versions(home, scores, measure="accuracy", classes=lambda number: None):
    """One for each score, counting version 0."""
    with home.write() as tx:
        tx.set_fact("measure", measure)
        tx.set_fact("holdout", {"records": 1000})
        first = tx.get(schema.versions, number=0)._asdict()
        for number, score in enumerate(scores):
            own = {"number": number, "score": score, "class_scores": classes(number)}
            tx.put(schema.versions, **first | own)
        tx.update(schema.checkpoints, {}, version=len(scores) - 1)


def add_bundles(home, peer_id, received=(), sent=()):
    """Received ones are a time and a size. Sent ones have a state too."""
    with home.write() as tx:
        usual = {"peer_id": peer_id, "kind": "update", "carrier": "link"}
        add(tx, schema.inbox, [usual | _bundle(size, received_at=at) for at, size in received])
        usual = {"peer_id": peer_id, "kind": "model", "details": {"updates": []}}
        rows = [_bundle(size, queued_at=at, settled_at=at, state=state) for at, size, state in sent]
        add(tx, schema.outbox, [usual | row for row in rows])
        if received:
            last = max(at for at, _ in received)
            tx.update(schema.peers, {"node_id": peer_id}, last_contact_at=last)


def add_alert(home, kind, message, peer_id=None, ago=0):
    with home.write() as tx:
        at = home.clock().wall - ago
        tx.insert(schema.alerts, at=at, peer_id=peer_id, kind=kind, message=message)


def add_fleet(home, agents, days):
    """Agents that call twice a day. The second of every hundred turns bad."""
    now, rng = home.clock().wall, random.Random(0)
    with home.write() as tx:
        tx.update(schema.versions, {"number": 0}, created_at=now - days * DAY)
    for number in range(agents):
        name, bad, first = f"truck-{number}", number % 100 == 1, now - 12 * HOUR * rng.random()
        times = [first - 12 * HOUR * n for n in range(2 * days) if rng.random() < 0.9][::-1]
        updates = [_measured(rng, bad and at > now - 4 * DAY) for at in times]
        schedule = [1, [[[first, 1200, 12 * HOUR], 9600, None, None, None]], []]
        budget = {"runs_left": rng.randrange(61), "epsilon": 8 * math.sqrt(rng.random())}
        trust = {"suspicion": 1.4, "distrusted_at": now - 3 * DAY} if bad else {}
        peer_id = add_agent(home, name, updates, schedule=schedule, **budget, **trust)
        sent = [(at, 2100, "delivered") for at in times]
        add_bundles(home, peer_id, [(at, 1300) for at in times], sent)
        if bad:
            add_alert(home, "distrusted", f"{name}'s updates harm the model", peer_id, 3 * DAY)


def add(tx, table, rows):
    if rows:
        tx.connection.execute(table.insert(), rows)


def _bundle(size, **columns):
    return {"bundle_id": random.randbytes(8), "bytes": size, **columns}


def _measured(rng, bad):
    norm, sign = rng.gauss(2, 0.1) * (10 if bad else 1), -1 if bad else 1
    measures = {"norm": norm, "variance": norm**2 / 26_000, "cosine": rng.gauss(0.02 * sign, 0.01)}
    outcome = {"state": "refused", "reason": "its agent is distrusted"} if bad else {}
    return measures | outcome | {"effect": rng.gauss(3 * sign, 2)}
