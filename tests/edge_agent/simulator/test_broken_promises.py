"""A simulator that could not fail would prove nothing, so each promise is broken on purpose."""

from dataclasses import replace

import pytest

from edge_agent.agent import deployment, updates
from edge_agent.hub import intake
from edge_agent.node import mail, meters, windows
from edge_agent.node.post import StorePost
from edge_agent.privacy import admission, ledger
from edge_agent.simulator.world import BrokenPromise
from scheduler.emcon import OPEN, Orders
from store import records, schema
from transport.memory import Memory
from transport.session import Session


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


BREAKAGES = {
    ignore_emcon: "silence",
    ignore_windows: "silence",
    ignore_caps: "silence",
    allow_twice_the_budget: "privacy",
    forget_hashes: "privacy",
    forget_the_debts_of_removed_records: "privacy",
    lose_updates_after_the_receipt: "delivery",
    leave_updates_in_the_buffer: "delivery",
    never_take_a_receipt: "delivery",
    deploy_other_weights: "a good model",
    answer_the_revoked: "members only",
    accept_replays: "members only",
}


def story(simulate):
    orders = [
        {"from": "1d", "for": "1d"},
        {"level": "restricted", "for": "1d", "bytes_per_hour": "600B"},
    ]
    return simulate(
        7,
        {"emcon": orders},
        {"revoked_at": "1d"},
        parameters=20_000,
        settings={"privacy": {"runs_per_record": 6}},
        faults={"until": "4d", "reimports": 3, "strangers": 5},
    )


def test_the_story_passes_with_nothing_broken(simulate):
    assert story(simulate)["version"] > 3


@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda breakage: breakage.__name__)
def test_a_broken_promise_fails_the_simulation(simulate, monkeypatch, breakage):
    breakage(monkeypatch)
    with pytest.raises(BrokenPromise, match=f"promise of {BREAKAGES[breakage]} was broken"):
        story(simulate)
