"""Strangers, replays, damaged datagrams and restored backups."""

import random

import pytest

from tests.transport.rig import Rig
from transport import wire
from transport.cipher import Cipher
from transport.emulation import Quality
from transport.erasure import Layout, Position
from transport.errors import TransportError
from transport.memory import Memory

ELSEWHERE = ("elsewhere", 9)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, Quality(64_000, 0.3))


def exchange(rig, size=20_000):
    rig.agent.queue(size)
    rig.hub.queue(size)
    rig.call(30)
    assert rig.drain(30)
    rig.run(40)


def traces(node):
    files = sorted(node.folder.rglob("*"))
    return len(node.sent), len(node.inbox), len(node.addresses_heard), dict(node.state), files


def test_a_stranger_gets_no_answer_and_costs_no_disk(rig):
    rig.hub.members.clear()
    rig.agent.queue(50_000)
    rig.call(60)
    rig.run(100)
    assert rig.agent.sent
    assert traces(rig.hub) == (0, 0, 0, {}, [])


def test_a_stranger_cannot_be_called(rig):
    rig.agent.members.clear()
    with pytest.raises(TransportError, match="not enrolled"):
        rig.call()


def test_a_revoked_agent_is_cut_off_mid_transfer(rig):
    rig.agent.queue(100_000)
    rig.call()
    rig.run(5)
    answers = len(rig.hub.sent)
    rig.hub.members.clear()
    rig.hub.link.forget(rig.agent.id)
    rig.run(100)
    assert (len(rig.hub.sent), rig.hub.inbox) == (answers, [])
    assert not list(rig.hub.folder.rglob("*.part"))


def test_an_end_that_does_not_answer_stays_quiet(rig):
    rig.hub.answers = False
    data = rig.agent.queue(2000)
    rig.call(60)
    rig.run(100)
    assert (rig.hub.sent, rig.hub.inbox) == ([], [data])


def test_nothing_of_a_bundle_shows_on_the_air(rig):
    data = rig.agent.queue(500)
    (bundle_id,) = rig.agent.outbox
    rig.call()
    assert rig.drain(5)
    air = b"".join(sent.datagram for sent in rig.agent.sent + rig.hub.sent)
    assert data[:8] not in air
    assert bundle_id not in air


@pytest.mark.parametrize("restart", [False, True])
def test_replays_and_reflections_do_nothing(rig, restart):
    exchange(rig)
    rig.agent.restart()
    exchange(rig)
    recording = rig.agent.sent + rig.hub.sent
    for node in (rig.agent, rig.hub):
        if restart:
            node.restart()
        node.received.clear()
    rig.hub.queue(1000)
    before = traces(rig.agent), traces(rig.hub)
    for sent in recording:
        for node in (rig.agent, rig.hub):
            node.link.receive(sent.datagram, ELSEWHERE, rig.now)
        rig.run(0.1)
    assert (traces(rig.agent), traces(rig.hub)) == before


def test_datagrams_of_a_call_that_a_restart_ended_only_fill_gaps(rig):
    rig.agent.queue(50_000)
    rig.call()
    rig.run(3)
    rig.hub.running = False
    rig.run(1)
    rig.agent.link.close(rig.hub.id)
    rig.run(1)
    rig.hub.running = True
    rig.hub.restart()
    (part,) = rig.hub.folder.rglob("*.part")
    before, sizes = traces(rig.hub), [part.stat().st_size]
    for _ in range(2):
        for sent in rig.agent.sent:
            rig.hub.link.receive(sent.datagram, ELSEWHERE, rig.now)
            rig.run(0.1)
        sizes.append(part.stat().st_size)
    assert sizes[0] < sizes[1] == sizes[2]
    assert traces(rig.hub) == before
    assert rig.hub.link.heard_at(rig.agent.id) < 0


def test_link_state_of_the_first_release_is_read(rig):
    rig.hub.state[rig.agent.id] = b"\x01\x05\x00\x01\x07\x03\x01bundleid\x64\x00\x00\x00"
    memory = Memory(rig.hub, rig.agent.id, rig.rng.randbytes)
    assert memory.begun[b"bundleid"].symbol_bytes == 100
    assert not memory.admit(wire.CallId(7, 3))
    assert memory.admit(wire.CallId(7, 4))


def test_a_replay_cannot_redirect_a_live_transfer(rig):
    rig.hub.queue(100_000)
    rig.call()
    rig.run(5)
    for sent in rig.agent.sent[:-1]:
        rig.hub.link.receive(sent.datagram, ELSEWHERE, rig.now)
    assert rig.drain(15)
    assert {sent.address for sent in rig.hub.sent} == {rig.agent.address}


@pytest.mark.parametrize("seed", range(6))
def test_replays_at_any_moment_change_nothing_that_is_sent(tmp_path, seed):
    """Through calls, pushes and restarts, a run with replays sends what one without does."""

    def air(folder, replays):
        rig, story = Rig(folder, Quality(64_000, 0.3), seed), random.Random(seed)
        heard, chance = [], random.Random(seed)
        for _ in range(12):
            node = story.choice([rig.agent, rig.hub])
            if story.random() < 0.3:
                node.restart()
            node.queue(story.choice([100, 9000]))
            rig.call(5) if story.random() < 0.7 else rig.push(0.1, 5)
            for _ in range(20):
                rig.run(0.4)
                if replays:
                    heard = [s for s in rig.agent.sent + rig.hub.sent if s.at < rig.now - 1]
                for sent in chance.sample(heard, min(5, len(heard))):
                    for each in rig.agent, rig.hub:
                        each.link.receive(sent.datagram, ELSEWHERE, rig.now)
        assert bool(heard) == replays
        return [(node.sent, node.addresses_heard) for node in (rig.agent, rig.hub)]

    assert air(tmp_path / "with", replays=True) == air(tmp_path / "without", replays=False)


def test_a_call_that_never_arrived_is_void_once_a_later_one_has(rig):
    rig.loses = lambda node, datagram: True
    rig.call(10)
    rig.run(20)
    missed, rig.loses = list(rig.agent.sent), lambda node, datagram: False
    exchange(rig)
    rig.hub.queue(1000)
    before = traces(rig.hub)
    for sent in missed:
        rig.hub.link.receive(sent.datagram, ELSEWHERE, rig.now)
    rig.run(20)
    assert missed
    assert traces(rig.hub) == before


def withheld(rig, node, seconds):
    """What a node sends in a window while none of it arrives."""
    before, rig.loses = len(node.sent), lambda sender, datagram: sender is node
    rig.call(seconds)
    rig.run(seconds + 10)
    rig.loses = lambda sender, datagram: False
    return node.sent[before:]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("waiting", [0, 100_000])
def test_a_call_that_never_arrived_draws_only_questions(rig, restart, waiting):
    exchange(rig)
    first = withheld(rig, rig.agent, 3600)[0]
    if restart:
        rig.hub.restart()
    if waiting:
        rig.hub.queue(waiting)
    rig.hub.sent.clear()
    for _ in range(2):
        rig.hub.link.receive(first.datagram, ELSEWHERE, rig.now)
        rig.run(4000)
    assert len(rig.hub.sent) == 8
    assert max(sent.size for sent in rig.hub.sent) < 70
    assert set(rig.hub.addresses_heard) == {rig.agent.address}
    rig.call()
    assert rig.drain(15)


@pytest.mark.parametrize("after", [0, 100])
def test_the_end_of_a_call_that_never_arrived_redirects_nothing(rig, after):
    rig.hub.queue(200_000)
    rig.call(60)
    rig.run(5)
    before, rig.loses = len(rig.agent.sent), lambda node, datagram: node is rig.agent
    rig.run(2 + after)
    missed = rig.agent.sent[before:][:2]
    assert len(missed) == 2
    for sent in missed:
        rig.hub.link.receive(sent.datagram, ELSEWHERE, rig.now)
        rig.run(0.5)
    rig.loses = lambda node, datagram: False
    rig.call(100)
    assert rig.drain(60)
    assert sum(sent.size for sent in rig.hub.sent if sent.address == ELSEWHERE) < 300
    assert set(rig.hub.addresses_heard) == {rig.agent.address}


def test_answers_that_never_arrived_do_not_make_an_agent_speak_in_a_later_window(rig):
    rig.hub.queue(100_000)
    missed = withheld(rig, rig.hub, 3)
    rig.hub.outbox.clear()
    rig.call(600)
    rig.run(10)
    before = len(rig.agent.sent)
    for sent in missed:
        rig.agent.link.receive(sent.datagram, ELSEWHERE, rig.now)
        rig.run(0.5)
    assert missed
    assert len(rig.agent.sent) == before


@pytest.mark.parametrize("loss", [0, 0.2])
def test_an_agent_that_calls_from_a_new_address_each_time_is_served(rig, loss):
    rig.set_quality(Quality(9600, 1.5, loss))
    for port in range(30):
        rig.agent.address = ("agent", port)
        rig.ends(("up", "down")[port % 2])[0].queue(100)
        rig.hub.queue(3000)
        rig.call(300)
        assert rig.drain(300)
        assert rig.hub.addresses_heard[-1] == rig.agent.address
        rig.run(400)


def test_an_idle_call_from_a_new_address_costs_one_more_datagram(rig):
    exchange(rig)
    rig.agent.address = ("agent", 2)
    rig.agent.sent.clear()
    rig.hub.sent.clear()
    rig.call(60)
    rig.run(100)
    assert (len(rig.agent.sent), len(rig.hub.sent)) == (2, 1)
    assert rig.hub.addresses_heard[-1] == ("agent", 2)


def test_the_hub_learns_where_to_push_although_idle_calls_meet_loss(rig):
    rig.set_quality(Quality(9600, 1.5, 0.2))
    for port in range(50):
        rig.agent.address = ("agent", port)
        rig.call(600)
        rig.run(700)
        assert rig.hub.addresses_heard[-1] == rig.agent.address


@pytest.mark.parametrize("rate_bps", [9600, 1_000_000])
def test_a_translator_that_forgets_idle_ports_costs_little_airtime(rig, rate_bps):
    last_used = 0.0

    def rebinds(node, datagram):
        nonlocal last_used
        if node is rig.agent and rig.now > last_used + 30:
            node.address = ("agent", node.address[1] + 1)
        last_used = rig.now
        return False

    rig.set_quality(Quality(rate_bps, 1.0))
    rig.loses = rebinds
    rig.call()
    rig.run(86_400)
    assert rig.agent.bytes_sent + rig.hub.bytes_sent < 20_000
    rig.hub.queue(3000)
    assert rig.drain(1300)


def test_an_idle_agent_is_followed_from_host_to_host(rig):
    exchange(rig)
    rig.call()
    for host in "satellite", "cellular", "harbour":
        rig.agent.address = (host, 1)
        rig.run(1300)
        assert rig.hub.addresses_heard[-1] == rig.agent.address


def test_the_hub_follows_an_agent_to_a_new_address(rig):
    rig.hub.queue(100_000)
    rig.call()
    rig.run(5)
    first, rig.agent.address = rig.agent.address, ("agent", 2)
    assert rig.drain(30)
    assert rig.hub.addresses_heard == [first, ("agent", 2)]


@pytest.mark.parametrize("restored", ["agent", "hub"])
def test_a_node_restored_from_a_backup_talks_at_once(rig, restored):
    node = getattr(rig, restored)
    exchange(rig)
    backup = dict(node.state)
    for _ in range(5):
        node.restart()
        exchange(rig, 100)
    node.state = backup
    node.restart()
    rig.agent.queue(100)
    rig.call()
    assert rig.drain(1)


def test_state_is_bounded_and_even_a_very_old_backup_is_heard_in_the_end(rig):
    for _ in range(300):
        rig.agent.restart()
        rig.call(1)
        rig.run(2)
    assert len(rig.hub.state[rig.agent.id]) < 2000
    before = traces(rig.hub)
    rig.hub.link.receive(rig.agent.sent[0].datagram, ELSEWHERE, rig.now)
    rig.run(5)
    assert traces(rig.hub) == before
    rig.agent.state.clear()
    rig.agent.restart()
    rig.agent.queue(100)
    rig.call()
    assert rig.drain(60)


@pytest.mark.parametrize(("state", "cause"), [(b"\x02", "newer"), (b"\x01\x05", "cut short")])
def test_unreadable_state_is_refused_and_not_replaced(rig, state, cause):
    rig.hub.state[rig.agent.id] = state
    with pytest.raises(TransportError, match=cause):
        Memory(rig.hub, rig.agent.id, rig.rng.randbytes)


def test_damaged_datagrams_do_nothing(rig):
    rig.loses = lambda node, datagram: True
    rig.agent.queue(100)
    rig.call(1)
    rig.run(2)
    good = rig.agent.sent[0].datagram
    for at in range(len(good)):
        flipped = good[:at] + bytes([good[at] ^ 0x80]) + good[at + 1 :]
        for datagram in (good[:at], flipped, rig.rng.randbytes(at)):
            rig.hub.link.receive(datagram, ELSEWHERE, rig.now)
    rig.run(5)
    assert traces(rig.hub) == (0, 0, 0, {}, [])


def test_nonsense_from_a_member_never_raises_or_delivers(rig):
    rng = random.Random(1)
    cipher = Cipher(rig.agent.identity.opener, rig.hub.identity.public)
    rig.hub.queue(100_000)
    for number in range(3000):
        needs = wire.Needs({0: wire.Gap(3, 9)}, 1, cut_short=False)
        message = wire.Message(
            number % 50,
            asks=True,
            opening=wire.Opening(wire.CallId(1, 1 + number // 50), 64_000, 0.3, 1232, 5, None),
            receipts=(bytes(8),),
            report=wire.Report(number % 7, 1, 0, 0, needs),
            cargo=wire.Cargo(
                number % 5, Layout(bytes(8), 90, 30), Position(0, number % 2), bytes(30)
            ),
        )
        plain = bytearray(wire.encode(message))
        for _ in range(rng.randrange(3)):
            plain[rng.choice([0, *range(4, len(plain))])] = rng.randrange(256)
        rig.hub.link.receive(cipher.seal(bytes(plain), None), ELSEWHERE, rig.now)
        rig.run(0.05)
    assert rig.hub.sent
    assert rig.hub.inbox == []
    assert len(list(rig.hub.folder.rglob("*.part"))) <= 4
