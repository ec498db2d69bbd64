import errno
import io
import math
import tempfile
import tracemalloc

import numpy as np
import pytest

from edge_agent import steering
from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.hub import enrol, rounds, rules
from edge_agent.roles import role_of
from edge_agent.settings import Aggregation, resolve
from edge_agent.worker.jobs import Jobs
from scheduler.units import DAY
from tests.edge_agent.hub.test_rounds import moved_by_round, send
from tests.support import Bench, plan, rows, settle, slots, train

ROBUST = ["trimmed-mean", "median", "multi-krum"]


def combine(rule, matrix, weights=None, tolerate=1):
    settings = Aggregation(rule=rule, tolerate=tolerate, buffer=100)
    contributions = rules.Contributions(io.BytesIO(), np.array(matrix, "f4"))
    return rules.combine(settings, contributions, weights or [1] * len(matrix))


def fleet(folder, agents, **aggregation):
    bench = Bench(folder, aggregation={"momentum": 0, "look_ahead": 0} | aggregation)
    return bench, [bench.agent(f"a{number}") for number in range(agents)]


def state(bench):
    with bench.hub.read() as tx:
        return rounds.current(tx, bench.hub.settings(tx).aggregation, bench.clock()).waits_for


def next_work(bench):
    role, orders = role_of(bench.hub), bench.hub.orders.read().orders
    with bench.hub.read() as tx:
        return role.work_at(tx, orders)


def test_the_median_takes_the_middle_of_each_coordinate_whatever_the_weights():
    assert combine("median", [[1, 9], [2, -5], [90, 3]], [1, 1, 50])[0].tolist() == [2, 3]
    assert combine("median", [[1], [2], [4], [90]])[0].tolist() == [3]


def test_the_trimmed_mean_drops_both_ends_and_weighs_the_rest():
    matrix = [[1, 8], [2, -70], [4, 2], [90, 6]]
    assert combine("trimmed-mean", matrix)[0].tolist() == [3, 4]
    # (3×2 + 1×4) / 4, and (1×2 + 7×6) / 8
    assert combine("trimmed-mean", matrix, [5, 3, 1, 7])[0].tolist() == [2.5, 5.5]
    assert combine("trimmed-mean", [[-9], [-8], [1], [2], [70], [80]], tolerate=2)[0] == 1.5


def test_multi_krum_leaves_out_the_furthest_from_its_nearest_neighbours():
    # By two neighbours the scores are 5, 2, 5, 65, 82.
    change, left_out = combine("multi-krum", [[0], [1], [2], [10], [11]], [1, 1, 2, 4, 9])
    assert (change.tolist(), left_out) == ([(0 + 1 + 4 + 40) / 8], [4])


@pytest.mark.parametrize("rule", ROBUST)
def test_colluders_with_the_most_weight_cannot_leave_the_honest_range(rule):
    honest = np.random.default_rng(0).normal(1, 0.1, (5, 40)).astype("f4")
    matrix = [np.full(40, -1e30), *honest, np.full(40, -1e30)]
    change, _ = combine(rule, matrix, [3, 1, 1, 1, 1, 1, 3], tolerate=2)
    assert ((honest.min(0) <= change) & (change <= honest.max(0))).all()


@pytest.mark.parametrize("rule", ROBUST)
def test_stripes_do_not_change_the_answer(rule, monkeypatch):
    matrix, weights = np.random.default_rng(1).normal(size=(6, 103)), [1, 2, 3, 4, 5, 6]
    whole, left_out = combine(rule, matrix, weights)
    monkeypatch.setattr(rules, "_STRIPE_VALUES", 60)
    assert combine(rule, matrix, weights) == (pytest.approx(whole), left_out)


@pytest.mark.parametrize("rule", ROBUST)
def test_memory_does_not_grow_with_the_round(rule, monkeypatch, tmp_path):
    monkeypatch.setattr(rules, "_STRIPE_VALUES", 10_000)
    generator, parameters = np.random.default_rng(2), 100_000
    settings = Aggregation(rule=rule)
    tracemalloc.start()
    try:
        with tempfile.TemporaryFile(dir=tmp_path) as file:
            made = (generator.random(parameters, "f4") for _ in range(40))
            rules.combine(settings, rules.Contributions(file, made), [1] * 40)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * 4 * parameters


@pytest.mark.parametrize(("agents", "tolerate"), [(5, 1), (8, 1), (8, 2), (11, 4), (20, 4)])
def test_the_rules_agree_with_flower(agents, tolerate, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    flower = pytest.importorskip("flwr.server.strategy.aggregate")
    generator = np.random.default_rng(agents)
    matrix = generator.normal(size=(agents, 500)).astype("f4")
    records = generator.integers(100, 300, agents).tolist()
    results = [([row], count) for row, count in zip(matrix, records, strict=True)]
    # Flower rounds its share down to a count, and never weighs a trimmed mean.
    share = (tolerate + 0.5) / agents
    for rule, weights, (expected,) in [
        ("median", records, flower.aggregate_median(results)),
        ("trimmed-mean", None, flower.aggregate_trimmed_avg(results, share)),
        ("multi-krum", records, flower.aggregate_krum(results, tolerate, agents - tolerate)),
    ]:
        change, _ = combine(rule, matrix, weights, tolerate)
        assert change == pytest.approx(expected, abs=1e-6), rule


def test_the_mean_agrees_with_flower(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    flower = pytest.importorskip("flwr.server.strategy.aggregate")
    bench, agents = fleet(tmp_path, 3)
    sent = [(0.1, 100), (0.2, 150), (0.25, 300)]
    for agent, (value, records) in zip(agents, sent, strict=True):
        send(bench, agent, value, records=records)
    (expected,) = flower.aggregate([([np.array([value])], records) for value, records in sent])
    assert moved_by_round(bench) == pytest.approx(expected[0], rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "tolerate", "fewest"),
    [("median", 1, 3), ("trimmed-mean", 3, 7), ("multi-krum", 1, 5), ("multi-krum", 2, 7)],
)
def test_a_buffer_that_gives_no_guarantee_is_refused(rule, tolerate, fewest):
    def settings(buffer):
        chosen = {"rule": rule, "tolerate": tolerate, "buffer": buffer}
        return resolve({"aggregation": chosen}, None, "fleet.toml")

    assert settings(fewest).aggregation.fewest_agents == fewest
    with pytest.raises(BadInput, match=f"{rule} needs {fewest} agents.*buffer to {fewest}"):
        settings(fewest - 1)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ({"rule": "mean"}, (0.1 + 0.12 + 0.14 + 2 * 0.2 + 0.4) / 6),
        ({"rule": "mean", "weights": "equal"}, (0.1 + 0.12 + 0.14 + 0.2 + 0.4) / 5),
        ({"rule": "median"}, 0.14),
        ({"rule": "trimmed-mean"}, (0.12 + 0.14 + 2 * 0.2) / 4),
        ({"rule": "multi-krum"}, (0.1 + 0.12 + 0.14 + 2 * 0.2) / 5),
        ({"rule": "multi-krum", "weights": "equal"}, (0.1 + 0.12 + 0.14 + 0.2) / 4),
    ],
)
def test_a_round_follows_the_rule_and_the_weights(tmp_path, aggregation, expected):
    bench, agents = fleet(tmp_path, 5, **aggregation)
    for agent, value in zip(agents, [0.1, 0.12, 0.14, 0.2, 0.4], strict=True):
        send(bench, agent, value, records=200 if value == 0.2 else 100)
    assert moved_by_round(bench) == pytest.approx(expected, rel=1e-4)


def test_a_contribution_is_clipped_discounted_and_averaged_before_the_rule(tmp_path):
    bench, (low, middle, high) = fleet(tmp_path, 3, rule="median")
    for base in range(3):
        for agent in (low, middle, high):
            send(bench, agent, 0.1, base=base)
        bench.aggregate()
    send(bench, low, 0.1, base=3)
    send(bench, middle, 0.1, base=0, records=100)
    send(bench, middle, 50.0, base=3, records=300)
    send(bench, high, 0.29, base=3)
    assert moved_by_round(bench) == pytest.approx(0.25 * 0.05 + 0.75 * 0.3, rel=1e-3)


def test_a_flood_from_one_agent_sways_neither_the_rule_nor_the_clipping(tmp_path):
    bench, (one, two, flooder) = fleet(tmp_path, 3, rule="median")
    send(bench, one, 0.1)
    send(bench, two, 0.2)
    for _ in range(6):
        send(bench, flooder, 1e-6)
    assert moved_by_round(bench) == pytest.approx(0.1, rel=1e-4)


def test_a_short_round_outlasts_its_deadline_and_an_order_to_close(tmp_path):
    bench, agents = fleet(tmp_path, 4, rule="median")
    for agent in (agents[0], agents[0], agents[1]):
        send(bench, agent)
    bench.clock.advance(DAY)
    why = "waits for 1 more agent, because median needs 3 agents in a round to tolerate 1 bad one"
    assert (state(bench), next_work(bench)) == (why, math.inf)
    with pytest.raises(Refused, match=why):
        Jobs(bench.hub).aggregate()
    send(bench, agents[2])
    assert bench.aggregate(forced=False) == 1
    assert Jobs(bench.hub).aggregate() is None


def test_a_fleet_too_small_is_told_so_and_another_rule_frees_its_round(tmp_path):
    bench, agents = fleet(tmp_path, 3, rule="multi-krum")
    assert "the fleet has 3 active" in state(bench)
    for agent in agents:
        send(bench, agent)
    assert (bench.aggregate(), next_work(bench)) == (None, math.inf)
    assert "the fleet has 3 active" in state(bench)
    steering.change_setting(bench.hub, "aggregation.rule", "median")
    assert bench.aggregate(forced=False) == 1


@pytest.mark.parametrize("revoked", [False, True])
def test_a_round_that_loses_an_agent_goes_back_to_waiting(tmp_path, revoked):
    bench, agents = fleet(tmp_path, 3, rule="trimmed-mean")
    send(bench, agents[0])
    send(bench, agents[1])
    if revoked:
        send(bench, agents[2])
        enrol.revoke(bench.hub, "a2")
    else:
        send(bench, agents[2], payload=b"junk")
    assert (bench.aggregate(), next_work(bench)) == (None, math.inf)
    assert [row.state for row in rows(bench.hub, "updates")] == ["buffered"] * 2 + ["refused"]


def test_an_agent_that_is_left_out_learns_why_and_trains_once_a_version(tmp_path):
    bench, others = fleet(tmp_path, 4, rule="multi-krum")
    odd = bench.agent("odd", records=100)
    for version in (1, 2):
        train(odd, planned=True)
        bench.carry(odd, bench.hub)
        bench.carry(bench.hub, odd)
        assert plan(odd) == math.inf
        for agent in others:
            send(bench, agent, 0.01, base=version - 1)
        assert bench.aggregate() == version
        bench.carry(bench.hub, odd)
        settle(odd)
        last = rows(odd, "outbox", kind="update")[-1]
        assert (last.state, last.base_version) == ("refused", version - 1)
        assert f"multi-krum left it out of version {version}" in last.reason
        assert slots(odd)["global"] == len(rows(odd, "runs")) == version
        bench.clock.advance(DAY)
    assert rows(bench.hub, "versions")[-1].cycle == pytest.approx(2)


def test_a_full_disk_keeps_the_round_and_says_what_it_needs(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    bench, agents = fleet(tmp_path, 3, rule="median")
    for agent in agents:
        send(bench, agent)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda dir: Full())
        with pytest.raises(Failure, match=r"needs 324 bytes.*No space"):
            bench.aggregate()
    assert bench.aggregate() == 1
