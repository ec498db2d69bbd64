"""What must be true of a fleet's homes after any failure. The top hub's home comes first."""

from collections import Counter

import safetensors.numpy

from edge_agent.node import versions
from edge_agent.node.home import is_hub
from store import models, outbox, schema
from tests.support import rows
from transport.lineage import Lineage


def achieved(homes):
    """Facts that nothing may undo, once anyone has been told of them."""
    facts = set()
    for home in homes:
        with home.read() as tx:
            found = [("node", home.identity.public.node_id)]
            found += [("peer", peer.node_id) for peer in tx.all(schema.peers)]
            found += [("charge", each.block_id, each.run_id) for each in tx.all(schema.charges)]
            found += [("finished", run.id) for run in tx.all(schema.runs, state="finished")]
            found += [("arrived", each.bundle_id) for each in tx.all(schema.inbox)]
            found += [
                ("counted", update.digest, update.counted_in)
                for update in tx.all(schema.updates, state="counted")
            ]
            if tx.fact("hub_id") or tx.all(schema.members):  # A relay gives up its own first one.
                found += [("version", each.number, each.digest) for each in tx.all(schema.versions)]
        facts |= {(home.paths.folder.name, *fact) for fact in found}
    return facts


def require_kept(facts, homes):
    lost = facts - achieved(homes)
    assert not lost, f"work that was done is undone: {min(lost, key=str)}"


def require_all(homes):
    """Daemons may be running, so whoever could only know less is always read first."""
    by_id = {home.identity.public.node_id: home for home in homes}
    for home in homes:
        home.database.check()
        with home.read() as tx:
            _require_whole(home, tx)
            _require_honest_ledger(tx)
            _require_counted_once(tx)
            above, deploys = tx.fact("hub_id"), not is_hub(tx)
        if above:
            _require_agreement(home, by_id[above])
        if above and deploys and home.paths.deployed.exists():
            _require_signed(home.paths.deployed.read_bytes(), homes[0])


def _require_whole(home, tx):
    home.settings(tx)
    assert home.orders.read().readable, "the EMCON orders cannot be read"
    for slot in models.numbers(tx):
        versions.load(tx, models.held_in(tx, slot))
    for block in tx.all(schema.blocks):
        if block.file:
            size = (home.paths.records / block.file).stat().st_size
            assert size > 8 * block.records, f"block {block.id} has lost its records"


def _require_honest_ledger(tx):
    charged = Counter(charge.block_id for charge in tx.all(schema.charges))
    for block in tx.all(schema.blocks):
        assert block.runs == charged[block.id], f"block {block.id} has forgotten a run"
        assert bool(block.runs) == (block.epsilon_spent > 0), f"block {block.id} spent nothing"
        assert block.epsilon_spent <= block.epsilon_ceiling
    assert all(tx.all(schema.charges, run_id=run.id) for run in tx.all(schema.runs))
    if not is_hub(tx):
        made = [row.details["run"] for row in tx.all(schema.outbox, kind="update")]
        finished = [run.id for run in tx.all(schema.runs, state="finished")]
        assert made == finished, f"runs {finished} ended as updates from runs {made}"


def _require_counted_once(tx):
    published = {version.number for version in tx.all(schema.versions)}
    for member in tx.all(schema.members):
        numbers = [update.sequence for update in tx.all(schema.updates, peer_id=member.peer_id)]
        assert len(numbers) == len(set(numbers)) == member.updates_received, "taken in twice"
    assert not tx.all(schema.updates, state="forked"), "an agent's history has gone back"
    if is_hub(tx) and not tx.fact("hub_id"):
        counted = {update.counted_in for update in tx.all(schema.updates, state="counted")}
        rounds = {each.number for each in tx.all(schema.versions) if "agent" in each.note}
        assert rounds <= counted <= published, "a round and its updates disagree"


def _require_agreement(home, hub):
    node_id = home.identity.public.node_id
    ended = [row for row in rows(home, "outbox", kind="update") if row.state not in outbox.PENDING]
    heard = {update.sequence: update.state for update in rows(hub, "updates", peer_id=node_id)}
    for row in ended:
        assert row.sequence in heard, f"update {row.sequence} has a receipt, and its hub lost it"
        assert row.state in (outbox.State.DELIVERED, heard[row.sequence]), row.reason
    made = {row.sequence for row in rows(home, "outbox", kind="update")}
    assert heard.keys() <= made, "an update has left that its agent has forgotten"
    for one, other in ((home, hub), (hub, home)):
        (peer,) = rows(one, "peers", node_id=other.identity.public.node_id)
        assert Lineage.of(other.identity).chain.startswith(peer.chain), "announced keys are lost"


def _require_signed(data, hub):
    assert safetensors.numpy.load(data)
    with hub.read() as tx:
        kept = (each for each in reversed(tx.all(schema.versions)) if each.weights_id)
        version = next((each for each in kept if versions.export(tx, each) == data), None)
    assert version, "the deployed file is none of the hub's versions"
    versions.verify_old(Lineage.of(hub.identity), versions.manifest_of(version))
