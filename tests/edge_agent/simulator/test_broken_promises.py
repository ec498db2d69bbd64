"""A simulator that could not fail would prove nothing, so each promise is broken on purpose."""

from contextlib import suppress
from dataclasses import replace
from math import inf

import pytest

from edge_agent.agent import deployment, downlink, updates
from edge_agent.hub import aggregation, intake
from edge_agent.hub.pushes import Pusher
from edge_agent.node import courier, keys, mail, meters, sealing, windows
from edge_agent.node.gate import Gate
from edge_agent.node.post import StorePost
from edge_agent.privacy import admission, ledger
from edge_agent.relay import sums
from edge_agent.secure import hub as secure_hub
from edge_agent.secure import member, protocol
from edge_agent.simulator.world import BrokenPromise
from scheduler.emcon import OPEN, Orders
from store import models, outbox, records, schema
from store.transaction import Transaction
from tests.edge_agent.simulator.fleets import CALM
from tests.edge_agent.simulator.fleets import windows as every
from transport.errors import TransportError
from transport.lineage import SUCCESSION_BYTES, Lineage
from transport.memory import Memory
from transport.session import Session


def wrap(patch, owner, name):
    """Puts a function in the product's place, and gives it the real one first."""
    real = getattr(owner, name)
    return lambda broken: patch.setattr(owner, name, lambda *a, **k: broken(real, *a, **k))


def ignore_emcon(patch):
    patch.setattr(Orders, "level", OPEN)
    patch.setattr(Orders, "silences", lambda *_: [])


def ignore_windows(patch):
    real = windows.usable
    patch.setattr(windows, "usable", lambda *a: (replace(w, start=w.start - 60) for w in real(*a)))


def ignore_caps(patch):
    patch.setattr(meters.HourMeter, "has_room", lambda *_: True)


def allow_twice_the_budget(patch):
    real = ledger.total_budget
    patch.setattr(ledger, "total_budget", lambda *a: 2 * real(*a))


def forget_hashes(patch):
    patch.setattr(records, "locate", lambda *_: {})


def forget_the_debts_of_removed_records(patch):
    patch.setattr(admission, "open_block", _without_debts(admission.open_block))


def _without_debts(real):
    return lambda tx, hashes, terms, heir_to=None, **columns: real(tx, hashes, terms, **columns)


def lose_updates_after_the_receipt(patch):
    patch.setattr(intake, "take_update", lambda *_: None)


def leave_updates_in_the_buffer(patch):
    patch.setattr(intake, "conclude", lambda *_, **__: None)


def never_take_a_receipt(patch):
    patch.setattr(StorePost, "acknowledged", lambda *_: None)
    patch.setattr(updates, "learn", lambda *_: None)


def deploy_other_weights(patch):
    real = deployment.write_atomically
    patch.setattr(
        deployment, "write_atomically", lambda path, body, **k: real(path, body[:-1] + b"\1", **k)
    )


def answer_the_revoked(patch):
    patch.setattr(mail, "member", lambda tx, node_id: tx.find(schema.peers, node_id=node_id))


def accept_replays(patch):
    patch.setattr(Memory, "admit", lambda *_: True)
    patch.setattr(Session, "accept", lambda *_: True)


def forget_the_number_of_an_update(patch):
    @wrap(patch, updates, "learn")
    def _(real, home, tx, peer, outcomes):
        tx.update(schema.outbox, {"sequence": tuple(o.sequence for o in outcomes)}, sequence=None)


def lift_silence_on_reading_a_stick(patch):
    @wrap(patch, courier, "take_in")
    def _(real, home, *rest):
        home.orders.start()
        return real(home, *rest)


def write_sticks_for_the_revoked(patch):
    @wrap(patch, Transaction, "all")
    def _(real, tx, table, **where):
        return real(tx, table, **({} if where == {"revoked": False} else where))


def give_receipts_for_damaged_files(patch):
    @wrap(patch, mail, "take_in")
    def _(real, home, tx, desk, peer, data, carrier):
        with suppress(TransportError):
            return real(home, tx, desk, peer, data, carrier)
        return mail.note_arrival(home, tx, peer, data, "bundle", carrier)


def go_back_for_a_late_model(patch):
    @wrap(patch, downlink, "take_model")
    def _(real, home, tx, hub, model):
        if model.number < models.newest(tx).number:
            models.point(tx, models.Slot.GLOBAL, models.numbers(tx)[models.Slot.LAST_GOOD])
            tx.update(schema.versions, {}, passed_trial=None)
        else:
            real(home, tx, hub, model)


def honour_retired_keys(patch):
    @wrap(patch, sealing, "unseal")
    def _(real, home, tx, peer, data):
        lineage = keys.lineage_of(peer)
        with suppress(TransportError):
            retired = Lineage(lineage.first, lineage.chain[:-SUCCESSION_BYTES])
            return sealing.open_with_any(home.identity, retired.current, data)[1:]
        return real(home, tx, peer, data)


def never_follow_new_keys(patch):
    patch.setattr(keys, "follow", lambda *_: False)


def never_push(patch):
    patch.setattr(Pusher, "calls", lambda *_: ({}, inf))


def silence_only_the_uplink(patch):
    @wrap(patch, Gate, "send")
    def _(real, gate, datagram, address, rate, downward):
        if downward:
            gate._emit(datagram, address)
        return downward or real(gate, datagram, address, rate)


def send_each_sum_twice(patch):
    @wrap(patch, updates, "queue")
    def _(real, home, tx, run_id, update):
        if run_id == updates.NO_RUN:
            real(home, tx, run_id, update)
        return real(home, tx, run_id, update)


def move_updates_to_each_new_sum(patch):
    patch.setattr(sums, "learn", lambda *_: None)

    @wrap(patch, sums, "add")
    def _(real, home, tx, *rest):
        real(home, tx, *rest)
        tx.update(schema.updates, {"state": intake.RELAYED}, sum_id=tx.find(schema.sums).id)


def carry_each_sum_into_the_next(patch):
    means = []

    @wrap(patch, sums, "add")
    def _(real, home, tx, sound, mean, records):
        means.append(mean)
        real(home, tx, sound, sum(means), records)


def report_a_counted_sum_as_refused(patch):
    @wrap(patch, sums, "learn")
    def _(real, home, tx, outcomes):
        real(home, tx, [outcome._replace(state="refused") for outcome in outcomes])


def end_a_sum_without_its_updates(patch):
    patch.setattr(sums, "end", lambda _, tx, row, *a, **k: tx.delete(schema.sums, id=row.id))


def unmask_one_value_wrongly(patch):
    @wrap(patch, protocol, "unmask")
    def _(real, *terms):
        total = real(*terms)
        total[-1] += 1
        return total


def count_part_of_a_cohort(patch):
    @wrap(patch, aggregation, "publish_round")
    def _(real, home, held_out, closing, sound):
        return real(home, held_out, closing, sound[1:])


def buffer_an_upload_with_no_seat(patch):
    @wrap(patch, secure_hub, "_take_upload")
    def _(real, home, tx, peer, update):
        (intake.take_update if peer.name.endswith("-1") else real)(home, tx, peer, update)


def forget_an_update_that_is_in_a_round(patch):
    patch.setattr(outbox, "KEPT_BODIES", 0)


def use_an_update_in_two_rounds(patch):
    wrap(patch, updates, "queue_unmasked")(lambda real, *terms: real(*terms) and real(*terms))


def mask_twice_for_one_round(patch):
    use_an_update_in_two_rounds(patch)

    @wrap(patch, member, "_mask")
    def _(real, home, tx, *rest):
        invitation = tx.fact("invitation")
        real(home, tx, *rest)
        tx.set_fact("invitation", invitation)


ORDERS = [
    {"from": "1d", "for": "1d"},
    {"level": "restricted", "for": "1d", "bytes_per_hour": "600B"},
]
BRISK = {"training": {"steps": 1, "min_interval": "2h"}}
ON_FOOT = {"windows": [], "courier_every": "6h"}
BY_RADIO = {
    "days": 7,
    "groups": [{"emcon": ORDERS}, {"revoked_at": "1d"}],
    "parameters": 20_000,
    "settings": {"privacy": {"runs_per_record": 6}, "training": {"steps": 1}},
    "faults": {"until": "4d", "reimports": 3, "strangers": 5},
}
BRIEF = {
    "days": 2,
    "groups": [{"windows": every("12h", length="10s")}],
    "settings": BRISK,
    "faults": CALM | {"until": "13h"},
}
BY_COURIER = {
    "days": 3,
    "groups": [{"courier_every": "6h", "emcon": [{"from": "1h"}]}, ON_FOOT | {"revoked_at": "3h"}],
    "settings": BRISK,
    "faults": CALM | {"until": "2d", "damaged_sticks": 4},
}
LATE_STICKS = {
    "days": 3,
    "groups": [ON_FOOT, {"windows": every("6h")}],
    "settings": BRISK | {"aggregation": {"buffer": 1}},
    "faults": CALM
    | {"until": "2.5d", "duplicated_sticks": 1, "reordered_sticks": 3, "late_sticks": 2},
}
NEW_KEYS = {
    "days": 3,
    "groups": [{}],
    "settings": BRISK,
    "faults": CALM | {"until": "1.5d", "rotations": 2, "strangers": 20},
}
LISTENING = {
    "days": 3,
    "groups": [{}, {"emcon": [{"from": "1h"}]}],
    "settings": BRISK | {"aggregation": {"buffer": 1}},
    "faults": CALM | {"until": "12h"},
}
RELAYED = {
    "days": 2,
    "groups": [{"relay": "ship", "windows": every("6h")}],
    "relays": [
        {
            "name": "ship",
            "windows": every("6h", first="1h"),
            "emcon": [{"from": "17h", "for": "2h"}],
        }
    ],
    "settings": BRISK,
}
SECURE = {
    "days": 0.4,
    "groups": [{"count": 4, "windows": every("2h")}],
    "settings": BRISK | {"aggregation": {"secure": True, "max_wait": "3h"}},
}

BREAKAGES = [
    (LISTENING, ignore_emcon, "silence", "under an order of silence"),
    (BY_RADIO, ignore_windows, "silence", "outside its windows"),
    (BY_RADIO, ignore_caps, "silence", "hourly cap"),
    (BY_RADIO, allow_twice_the_budget, "privacy", "past ε"),
    (BY_RADIO, forget_hashes, "privacy", "two blocks|past ε"),
    (BY_RADIO, forget_the_debts_of_removed_records, "privacy", "past ε"),
    (BY_RADIO, lose_updates_after_the_receipt, "delivery", "unknown at its hub"),
    (BY_RADIO, leave_updates_in_the_buffer, "delivery", "in the buffer"),
    (BRIEF, never_take_a_receipt, "delivery", "never left"),
    (BY_RADIO, forget_the_number_of_an_update, "delivery", "no record of"),
    (BY_RADIO, deploy_other_weights, "a good model", "deployed file"),
    (BY_RADIO, answer_the_revoked, "members only", "revoked"),
    (BY_RADIO, accept_replays, "members only", "stranger"),
    (BY_COURIER, lift_silence_on_reading_a_stick, "silence", "under an order of silence"),
    (BY_COURIER, write_sticks_for_the_revoked, "members only", "wrote to a stick"),
    (BY_COURIER, answer_the_revoked, "members only", "a revoked node's"),
    (BY_COURIER, give_receipts_for_damaged_files, "members only", "damaged or forged"),
    (LATE_STICKS, go_back_for_a_late_model, "a good model", "went back"),
    (NEW_KEYS, honour_retired_keys, "members only", "damaged or forged"),
    (NEW_KEYS, never_follow_new_keys, "delivery", "never left|stalled"),
    (LISTENING, never_push, "delivery", "pushed nothing"),
    (RELAYED, silence_only_the_uplink, "silence", "ship sent under an order"),
    (RELAYED, send_each_sum_twice, "delivery", "sums as"),
    (RELAYED, move_updates_to_each_new_sum, "delivery", "two sums"),
    (RELAYED, carry_each_sum_into_the_next, "delivery", "more than its updates"),
    (RELAYED, report_a_counted_sum_as_refused, "delivery", "its sum is counted"),
    (RELAYED, end_a_sum_without_its_updates, "delivery", "a sum that is gone"),
    (SECURE, unmask_one_value_wrongly, "delivery", "not the sum of its updates"),
    (SECURE, count_part_of_a_cohort, "delivery", "not one round's updates"),
    (SECURE, buffer_an_upload_with_no_seat, "delivery", "in the buffer"),
    (SECURE, forget_an_update_that_is_in_a_round, "delivery", "has not left in it"),
    (SECURE, use_an_update_in_two_rounds, "privacy", "for two rounds"),
    (SECURE, mask_twice_for_one_round, "privacy", "masked twice"),
]


def tell(simulate, days, groups, **fields):
    return simulate(days, *groups, **fields)


@pytest.mark.parametrize(
    "story", [BY_RADIO, BRIEF, BY_COURIER, LATE_STICKS, NEW_KEYS, LISTENING, RELAYED, SECURE]
)
def test_each_story_passes_with_nothing_broken(simulate, story):
    assert tell(simulate, **story)["version"] >= 2


@pytest.mark.parametrize(
    ("story", "breakage", "promise", "how"),
    [pytest.param(*row, id=row[1].__name__) for row in BREAKAGES],
)
def test_a_broken_promise_fails_the_simulation(
    simulate, monkeypatch, story, breakage, promise, how
):
    breakage(monkeypatch)
    with pytest.raises(BrokenPromise, match=f"promise of {promise} was broken .*({how})"):
        tell(simulate, **story)
