"""Fuzzing targets in the transport."""

from functools import partial
from itertools import count

from tests.bad_input import mutation
from tests.transport.rig import Rig
from transport import bundle, wire
from transport.channel import herald
from transport.cipher import Cipher, binding
from transport.emulation import Quality
from transport.erasure import Layout, Position
from transport.errors import TransportError
from transport.identity import Identity
from transport.lineage import Lineage
from transport.rotation import rotated

ELSEWHERE = ("elsewhere", 9)


def datagrams(rng, folder):
    """A member's, sealed properly, in the long and short forms, to a hub with data to send."""
    rig = Rig(folder, Quality(64_000, 0.3), rng.random())
    cipher = Cipher(rig.agent.identity.opener, rig.hub.identity.public)
    rig.hub.queue(20_000)

    def attempt(plain, bound_to):
        try:
            rig.hub.link.receive(cipher.seal(plain, bound_to), ELSEWHERE, rig.now)
            rig.run(0.05)
        except TransportError as error:
            raise AssertionError("the link must ignore what it cannot use") from error
        assert not rig.hub.inbox
        assert len(list(folder.rglob("*.part"))) <= 4
        rig.hub.sent.clear()
        wire.decode(plain, opens=bound_to is None)

    for turn in count():
        call, number = wire.CallId(1 + turn // 20, 1), turn % 20
        message = _odd_message(rng, call, number)
        plain = wire.encode(message)
        plain = mutation.of_bytes(rng, plain) if rng.random() < 0.4 else plain
        yield partial(attempt, plain, None if message.opening else binding(call, from_caller=True))


def _odd_message(rng, call, number):
    def odd(usual):
        return usual if rng.random() < 0.8 else rng.choice([0, 1, 255, 65_000, 2**30, 2**62])

    opening = wire.Opening(call, odd(64_000), odd(0.3), odd(1232), odd(5), odd(10**6))
    needs = wire.Needs({0: wire.Gap(odd(3), odd(9))}, odd(1), cut_short=rng.random() < 0.5)
    size = rng.choice([30, 30, 40])
    layout = Layout(bytes([rng.randrange(6)]) * 8, odd(rng.choice([30, 90, 20_000])), size)
    position = Position(odd(0), rng.choice([0, 1, 2, 255]))
    return wire.Message(
        number,
        asks=rng.random() < 0.5,
        opening=opening if number < 3 else None,
        receipts=(bytes(8),) * rng.randrange(3),
        report=wire.Report(odd(number), odd(number), odd(0), odd(0), rng.choice([needs, None])),
        cargo=wire.Cargo(odd(number // 4), rng.choice([layout, None]), position, bytes(size)),
    )


def heralds(rng, folder):
    """Anyone's. Only what the member itself signed is followed, and nothing is ever answered."""
    rig = Rig(folder, Quality(64_000, 0.3), rng.random())
    true, followed = _lineage(rng, rig.agent.identity), []

    def follow(peer_id, successions):
        followed.append(Lineage(true.first).followed(successions))
        return False

    def attempt(datagram):
        followed.clear()
        rig.hub.link.receive(datagram, ELSEWHERE, rig.now)
        rig.run(0.05)
        assert (rig.hub.sent, rig.hub.state, rig.hub.addresses_heard) == ([], {}, [])
        if not followed:
            raise TransportError("it was ignored")
        assert followed[0].begins(true)

    rig.hub.follow = follow
    while True:
        good = herald(rig.agent.id, rng.choice([true.chain, true.chain[:64], true.chain[64:128]]))
        yield partial(attempt, mutation.of_bytes(rng, good) if rng.random() < 0.7 else good)


def key_chains(rng, folder):
    true = _lineage(rng, Identity.generate(rng.randbytes))

    def attempt(data):
        lineage = Lineage.from_bytes(data)
        assert not lineage.chain or lineage.begins(true)

    while True:
        good = true.first.to_bytes() + true.between(0, rng.randrange(4))
        yield partial(attempt, mutation.of_bytes(rng, good))


def _lineage(rng, identity):
    for _ in range(3):
        identity = rotated(identity, rng.randbytes)
    return Lineage.of(identity)


def bundles(rng, folder):
    sender, recipient = (Identity.generate(rng.randbytes) for _ in range(2))
    good = bundle.seal(sender, recipient.public, "update", bytes(200))

    def attempt(data):
        assert bundle.unseal(recipient.opener, sender.public, data) == ("update", bytes(200))
        assert data == good

    while True:
        yield partial(attempt, mutation.of_bytes(rng, good) if rng.random() < 0.98 else good)
