"""A short seeded run of each fuzzing target, and the limits from both sides."""

import json
import math
import subprocess
import sys
from pathlib import Path

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.agent import enrol as agent_enrol
from edge_agent.codec import cbor
from edge_agent.errors import BadInput
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node import courier, enrolment, mail, messages
from edge_agent.node.messages import Model, Opening, Outcome, Outcomes, Period, Schedule
from edge_agent.roles import role_of
from edge_agent.worker import recipes
from scheduler.units import DAY
from store import schema
from tests.bad_input import fuzzing
from tests.support import rows, slots
from transport.identity import Identity

NOW = 1_800_000_000
PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**64), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.binary()
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_damaged_input_is_refused_or_can_be_used(name, tmp_path):
    totals = fuzzing.run(name, 60 if name == "grants" else 250, 0, tmp_path)
    if totals.faults:
        raise totals.faults[0]
    assert totals.accepted
    assert totals.refused


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    command = [sys.executable, "-m", "tests.bad_input.excess", tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    results = list(map(json.loads, child.stdout.splitlines()))
    assert results
    assert [(name, got) for name, expected, got, _ in results if expected not in got] == []


@settings(derandomize=True, deadline=None, max_examples=40)
@given(PLAIN, st.booleans())
def test_plain_cbor_is_read_whole_and_only_whole(value, canonical):
    data = cbor2.dumps(value, canonical=canonical)
    assert cbor.loads(data) == value
    for damaged in data[:-1], data[: len(data) // 2], data + b"\0":
        with pytest.raises(BadInput):
            cbor.loads(damaged)


def test_cbor_is_read_up_to_its_limits():
    assert cbor.loads(b"\x81" * cbor.DEEPEST + b"\0")
    assert len(cbor.loads(cbor2.dumps([0] * (cbor.MOST_ITEMS - 1)))) == cbor.MOST_ITEMS - 1
    for data in b"\x81" * (cbor.DEEPEST + 1) + b"\0", cbor2.dumps([0] * cbor.MOST_ITEMS):
        with pytest.raises(BadInput, match="more than"):
            cbor.loads(data)


def test_the_busiest_schedule_that_an_operator_would_make_is_read():
    periods = [Period(NOW, 1, 5), Period(None, None, None)]
    periods += [Period(n, 60, DAY) for n in range(558)]
    sent = Schedule(1, [Opening(each, 1e9, 0.001, 65_000, 0) for each in periods], periods)
    assert messages.decode(Schedule, messages.encode(sent)) == sent


@pytest.mark.parametrize(
    "change",
    [
        {"period": Period(1e308, 1, None)},
        {"period": Period(NOW, 1e-300, None)},
        {"period": Period(math.nan, 1, None)},
        {"rate_bps": 1e-320},
        {"datagram_bytes": 5},
    ],
)
def test_a_window_that_would_stop_a_hubs_planning_is_refused(change):
    window = Opening(Period(NOW, 60, None), 9600, None, None, None)._replace(**change)
    with pytest.raises(BadInput, match="well-formed schedule"):
        messages.decode(Schedule, messages.encode(Schedule(1, [window], [])))


def test_a_long_reason_is_cut_and_its_outcome_kept():
    data = messages.encode(Outcomes([Outcome(1, "refused", "x" * 10**6)]))
    assert messages.decode(Outcomes, data).outcomes == [(1, "refused", "x" * 1000)]


@pytest.mark.parametrize("payload", [b"", b"\x05", b"\x82\x05\x05", b"\x82\x82\xf6\xf6\x40"])
def test_a_malformed_snapshot_is_reported_like_any_model_that_does_not_fit(bench, payload):
    agent = bench.agent()
    with bench.hub.write() as tx:
        model = Model(1, b"", bytes(64), None, payload, [])
        mail.queue(bench.hub, tx, tx.all(schema.peers)[0], model, {"version": 0, "updates": []})
    courier.export(bench.hub, role_of(bench.hub), stick := bench.folder / "stick")
    assert courier.take_in(agent, role_of(agent), stick).kinds["model"] == 1
    assert slots(agent)["global"] == 0
    assert len(rows(agent, "outbox", kind="report")) == 1


def test_a_request_with_another_exchange_key_shows_in_its_fingerprint(bench):
    agent, path = bench.home("truck"), bench.folder / "truck.request"
    agent_enrol.init(agent, "truck", path)
    good, own = path.read_bytes(), agent.identity.public
    path.write_bytes(good.replace(own.exchange_key, Identity.generate().public.exchange_key))
    assert enrolment.read_request(path).lineage.current.fingerprint != own.fingerprint
    with pytest.raises(BadInput, match="another agent"):
        bench.enrol(agent)
    hub_enrol.revoke(bench.hub, "truck")
    path.write_bytes(good)
    bench.enrol(agent)


def test_a_grant_may_name_many_columns_but_not_lack_its_parts(bench):
    agent, path = bench.agent(), bench.folder / "truck.grant"
    good = enrolment.read_grant(path, agent.identity)[1]

    def write(**change):
        grant = good._replace(**change)
        path.write_bytes(enrolment.make_grant(Identity.generate(), agent.identity.public, grant))
        return path

    columns = list(map(str, range(150_000)))
    assert enrolment.read_grant(write(columns=columns), agent.identity)[1].columns == columns
    for change, cause in [
        ({"layout": None}, "well-formed grant"),
        ({"frozen": b"x"}, "frozen weights"),
        ({"policy": good.policy._replace(settings={})}, "lacks"),
        ({"name": "../truck"}, "cannot be a name"),
    ]:
        with pytest.raises(BadInput, match=cause):
            recipes.join(agent, write(**change), bench.recipe)
