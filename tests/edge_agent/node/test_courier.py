import os
import shutil
import tracemalloc

from edge_agent.hub import enrol
from edge_agent.node import courier, emcon
from edge_agent.roles import role_of
from edge_agent.steering import steer_bundle
from scheduler.emcon import SILENT
from store.outbox import State
from tests.support import rows, settle, slots, train, weights
from transport import bundle
from transport.courier import place
from transport.identity import Identity


def export(home, stick):
    return courier.export(home, role_of(home), stick)


def take_in(home, stick):
    return courier.take_in(home, role_of(home), stick)


def states(home):
    return [row.state for row in rows(home, "outbox", kind="update")]


def test_one_stick_carries_a_whole_round_for_many_silent_agents(bench, tmp_path):
    agents, stick = [bench.agent(name, 100) for name in "abc"], tmp_path / "stick"
    stick.mkdir()
    (stick / "holiday.jpg").write_bytes(b"not ours")
    for agent in agents:
        emcon.set_standing(agent.orders, SILENT)
        train(agent)
        export(agent, stick)
    assert take_in(bench.hub, stick).kinds == {"update": 3}
    assert take_in(bench.hub, stick / "edge-agent").seen_before == 3
    assert bench.aggregate(forced=False) == 1
    export(bench.hub, stick)
    for agent in agents:
        assert states(agent) == ["waiting"]
        take_in(agent, stick)
        assert not take_in(agent, stick).kinds
        settle(agent)
        assert (states(agent), slots(agent)["deployed"]) == (["counted"], 1)
        assert weights(agent).tobytes() == weights(bench.hub).tobytes()
        export(agent, stick)
    take_in(bench.hub, stick)
    export(bench.hub, stick)
    assert [member.updates_received for member in rows(bench.hub, "members")] == [1, 1, 1]
    assert {row.state for row in rows(bench.hub, "outbox")} == {"delivered"}
    assert {path.name.split("-")[-1] for path in stick.rglob("*.bundle")} == {"receipt.bundle"}
    assert (stick / "holiday.jpg").read_bytes() == b"not ours"


def test_a_damaged_file_is_named_spoils_nothing_else_and_comes_again(bench, tmp_path):
    agent, stick = bench.agent(records=100), tmp_path / "stick"
    train(agent)
    train(agent)
    export(agent, stick)
    first = min(stick.rglob("*.bundle"))
    whole = first.read_bytes()
    (first.parent / f".{first.name}.abc.partial").write_bytes(whole[:20])
    for damaged in (b"", whole[:10], whole[:-1], whole[:50] + bytes([whole[50] ^ 1]) + whole[51:]):
        first.write_bytes(damaged)
        (fault,) = take_in(bench.hub, stick).faults
        assert first.name in fault
        assert len(rows(bench.hub, "updates")) == 1
    export(agent, stick)
    assert not take_in(bench.hub, stick).faults
    assert len(rows(bench.hub, "updates")) == len(list(first.parent.iterdir())) == 2


def test_an_old_stick_cannot_take_a_model_back(bench, tmp_path):
    agent = bench.agent(records=100)
    bench.round(agent)
    export(bench.hub, tmp_path / "old")
    bench.round(agent)
    take_in(agent, tmp_path / "old")
    assert slots(agent)["global"] == 2


def test_a_held_update_stays_behind(bench):
    agent = bench.agent(records=100)
    update = train(agent)["update"]
    steer_bundle(agent, update, State.HELD)
    assert not bench.carry(agent, bench.hub).kinds
    steer_bundle(agent, update, State.WAITING)
    assert bench.carry(agent, bench.hub).kinds == {"update": 1}


def test_a_member_cannot_read_another_s_bundle_nor_a_revoked_one_contribute(bench, tmp_path):
    agent, other, stick = bench.agent(records=100), bench.agent("other"), tmp_path / "stick"
    bench.round(agent)
    export(bench.hub, stick)
    mine, theirs = (
        stick / "edge-agent" / home.identity.public.node_id.hex() for home in (agent, other)
    )
    shutil.rmtree(theirs)
    mine.rename(theirs)
    assert all("another node" in fault for fault in take_in(other, stick).faults)
    assert slots(other)["global"] == 0
    train(agent)
    enrol.revoke(bench.hub, "truck")
    assert "revoked" in bench.carry(agent, bench.hub).faults[0]
    assert len(rows(bench.hub, "updates")) == 1


def test_a_stranger_s_large_file_is_refused_unread(bench, tmp_path):
    hub = bench.hub.identity.public
    for name in "00000001", "0-keys":
        path = place(tmp_path, bytes(8), hub.node_id, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bundle.seal(Identity.generate(), hub, "update", b""))
        os.truncate(path, 200_000_000)
    tracemalloc.start()
    try:
        keys, update = take_in(bench.hub, tmp_path).faults
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "too large" in keys
    assert "not enrolled" in update
    assert peak < 50_000_000
