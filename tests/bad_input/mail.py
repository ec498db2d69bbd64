"""Fuzzing targets for what a member or a hub signs, against real homes."""

import math
import shutil
from contextlib import suppress
from functools import partial

from edge_agent.node import courier, enrolment, mail, messages, sealing, versions
from edge_agent.node.messages import Evidence, Opening, Outcome, Outcomes, Period, Policy, Report
from edge_agent.node.post import StorePost
from edge_agent.roles import role_of
from edge_agent.worker import recipes
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Window
from store import models, schema
from tests.bad_input import mutation
from tests.edge_agent.secure.test_rounds import Fleet
from tests.support import Bench
from transport import bundle
from transport.courier import addressed_to
from transport.identity import Identity
from transport.link import Contact, Link
from transport.shelf import Shelf

ALWAYS = Window(-math.inf, math.inf, Radio(9600), 0, -math.inf)


class Undo(Exception):
    """Rolls a transaction back, so that each attempt meets the same home."""


class RecordedFleet(Fleet):
    """Keeps a message of each kind, with a copy of its recipient as it was on arrival."""

    def __init__(self, folder):
        super().__init__(folder)
        self.cases = {}

    def carry(self, sender, recipient):
        stick = self.folder / "recorded"
        courier.export(sender, role_of(sender), stick)
        for path in addressed_to(stick, recipient.identity.public.node_id):
            kind, body = bundle.unseal(
                recipient.identity.opener, sender.identity.public, path.read_bytes()
            )
            self.keep(sender, recipient, kind, body)
        tally = courier.take_in(recipient, role_of(recipient), stick)
        shutil.rmtree(stick)
        return tally

    def keep(self, sender, recipient, kind, body):
        if kind not in self.cases:
            shutil.copytree(recipient.paths.folder, self.folder / f"before-{kind}")
            self.cases[kind] = sender.identity, self.home(f"before-{kind}"), kind, body


def bodies(rng, folder):
    fleet = RecordedFleet(folder)
    fleet.whole_round()
    hub, agent, now = fleet.hub, fleet.agents[0], fleet.clock.wall
    with hub.write() as tx:
        held, settings = versions.manifest_of(models.newest(tx)), hub.settings(tx).for_fleet()
        # The hub now has a model to push into any window that it is told of.
        tx.update(schema.members, {}, held_version=0)
        tx.update(schema.peers, {}, address=("127.0.0.1", 1))
    periods = [Period(now - 3 * HOUR, 4 * HOUR, DAY), Period(now + DAY, 600, None)]
    schedule = messages.Schedule(9, [Opening(p, 9600, 1, 500, 10**5) for p in periods], periods)
    outcomes = Outcomes([Outcome(1, "counted", 1), Outcome(2, "refused", "a reason")])
    downward = (
        outcomes,
        Policy(2**40, settings),
        Evidence(9, hub.identity.public.exchange_key, b"x"),
    )
    for ends, sent in ((agent, hub), (schedule, Report(held))), ((hub, agent), downward):
        for message in sent:
            fleet.keep(*ends, messages.kind_of(message), messages.encode(message))
    assert fleet.cases.keys() == messages.KINDS.keys()
    while True:
        for sender, home, kind, body in fleet.cases.values():
            data = bundle.seal(sender, home.identity.public, kind, mutation.of_body(rng, body))
            yield partial(_take_in, home, sender.public.node_id, data)


def _take_in(home, sender_id, data):
    role = role_of(home)
    with suppress(Undo), home.write() as tx:
        mail.take_in(home, tx, role, mail.member(tx, sender_id), data, "link")
        try:
            _plan(home, tx, role, sender_id)
        except Exception as error:
            raise AssertionError("what was accepted has stopped the node's planning") from error
        raise Undo


def _plan(home, tx, role, peer_id):
    orders, shelf = home.orders.read().orders, Shelf(home.paths.incoming)
    link = Link(home.identity, StorePost(home, role), shelf, answers=bool)
    mail.ready(home, tx, role, mail.member(tx, peer_id))
    role.work_at(tx, orders)
    for call in role.calls(tx, orders, ALWAYS, link)[0].values():
        radio = call.radio
        Contact(call.address, radio.rate_bps, call.until, radio.round_trip, radio.datagram_bytes)


def requests(rng, folder):
    identity, path = Identity.generate(rng.randbytes), folder / "request"

    def attempt():
        request = enrolment.read_request(path)
        # The signature leaves out the exchange key, which only the fingerprints confirm.
        assert request.lineage.current.signing_key == identity.public.signing_key
        assert "/" not in request.name
        assert request.name.isprintable()

    while True:
        path.write_bytes(mutation.of_body(rng, enrolment.make_request(identity, "truck")))
        yield attempt
        name = mutation.of_bytes(rng, b"truck relay").decode(errors="replace")
        path.write_bytes(enrolment.make_request(identity, name))
        yield attempt


def grants(rng, folder):
    """Signed properly, as anyone can, and taken through the whole of `join`."""
    bench = Bench(folder)
    agent, path = bench.agent(hub=bench.relay()), folder / "truck.grant"
    signed = messages.decode(enrolment.Signed, path.read_bytes())
    signer = enrolment.read_grant(path, agent.identity)[0]
    body = sealing.open_with_any(agent.identity, signer, signed.content)[2]
    forger = Identity.generate(rng.randbytes)
    while True:
        sealed = bundle.seal(forger, agent.identity.public, "grant", mutation.of_body(rng, body))
        path.write_bytes(enrolment._signed(forger, signed.kind, sealed))
        yield partial(recipes.join, agent, path, bench.recipe)
