import numpy as np
import pytest
from safetensors.numpy import load

from edge_agent.errors import BadInput, Refused
from edge_agent.flower import silo
from edge_agent.node import emcon, versions, windows
from edge_agent.worker import due, recipes
from scheduler.emcon import RESTRICTED, SILENT
from scheduler.windows import Always, Once, Radio
from store import models
from tests.edge_agent.relay.steps import outcomes, send
from tests.support import Bench, blobs, recipe_of, rows, slots, weights


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, aggregation={"momentum": 0, "look_ahead": 0})


def exported(hub):
    with hub.read() as tx:
        return load(versions.export(tx, models.newest(tx)))


def moved(model, by):
    return {name: values + np.float32(by) for name, values in model.items()}


def distance(model, start):
    return np.mean([(model[name] - start[name]).mean() for name in start])


def step(hub):
    with hub.read() as tx:
        return max(versions.load(tx, models.newest(tx)).steps)


def give(bench, model):
    changed, records = silo.contribute(bench.hub, None, model)
    return pytest.approx(distance(changed, model), abs=step(bench.hub) / 2), records


def test_each_contribution_is_given_once_even_across_a_restart(bench):
    one, two, start = bench.agent("one"), bench.agent("two"), exported(bench.hub)
    assert give(bench, start) == (0, 0)
    send(bench, one, bench.hub, 0.2, records=100)
    send(bench, two, bench.hub, 0.4, records=300)
    assert give(bench, start) == (0.35, 400)
    bench.hub.close()
    bench.hub = bench.home("hub")
    assert give(bench, start) == (0, 0)
    send(bench, two, bench.hub, 0.4, records=300)
    assert give(bench, start) == (0.3 * 0.5 ** (1 / 3), 300)


@pytest.mark.parametrize("momentum", [0, 0.6])
def test_the_result_becomes_one_signed_version(tmp_path, momentum):
    bench = Bench(tmp_path, aggregation={"momentum": momentum})
    agent, start = bench.agent(), exported(bench.hub)
    send(bench, agent, bench.hub, 0.2)
    silo.contribute(bench.hub, None, start)
    result = moved(start, 0.7)
    silo.take_result(bench.hub, None, result)
    silo.take_result(bench.hub, None, {k: v * np.float32(1 + 2e-7) for k, v in result.items()})
    assert give(bench, result) == (0, 0)
    bench.carry(bench.hub, agent)
    assert slots(agent)["global"] == 2
    assert outcomes(agent) == [("counted", "it went into version 1")]
    wanted = np.concatenate([result["weight"].ravel(), result["bias"]])
    assert weights(agent) == pytest.approx(wanted, abs=step(bench.hub) / 2)


def test_what_is_learned_while_flower_averages_is_kept_and_given_next(bench):
    agent, start = bench.agent(), exported(bench.hub)
    send(bench, agent, bench.hub, 0.2)
    give(bench, start)
    bench.carry(bench.hub, agent)
    send(bench, agent, bench.hub, 0.3)
    bench.aggregate()
    result = moved(start, 1.0)
    silo.take_result(bench.hub, None, result)
    assert distance(exported(bench.hub), start) == pytest.approx(1.3, abs=step(bench.hub) / 2)
    assert give(bench, result) == (0.3, 100)


def test_a_run_that_starts_from_a_newer_export_gets_nothing_twice(bench):
    agent = bench.agent()
    give(bench, exported(bench.hub))
    send(bench, agent, bench.hub, 0.4)
    bench.aggregate()
    assert give(bench, exported(bench.hub)) == (0, 100)


def test_a_first_model_replaces_a_new_hubs_but_not_one_that_has_learned(bench, tmp_path):
    start, other = exported(bench.hub), Bench(tmp_path / "other")
    silo.take_result(other.hub, None, moved(start, 1.0))
    assert distance(exported(other.hub), start) == pytest.approx(1, abs=step(other.hub) / 2)
    send(bench, bench.agent(), bench.hub, 0.4)
    assert give(bench, moved(start, 1.0)) == (-0.6, 100)


def test_what_was_rolled_back_is_not_given(bench):
    agent, start = bench.agent(), exported(bench.hub)
    send(bench, agent, bench.hub, 0.4)
    bench.aggregate()
    due.roll_back(bench.hub, None, 0)
    assert give(bench, start) == (0, 0)


def test_one_agents_claim_cannot_outweigh_the_federation(bench):
    for name, records in [("a", 100), ("b", 100), ("c", 10**9)]:
        send(bench, bench.agent(name), bench.hub, records=records)
    assert give(bench, exported(bench.hub))[1] == 500


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bias": None}, "no bias"),
        ({"bias": np.zeros(4)}, r"bias is \[4\]"),
        ({"more": np.zeros(3)}, "absent"),
        ({"bias": np.array(["a", "b", "c"])}, "real numbers"),
        ({"bias": np.full(3, np.nan)}, "not finite"),
        ({"bias": np.full(3, 1e300)}, "not finite"),
        ({"bias": np.full(3, 1e20)}, "too large"),
    ],
)
def test_a_model_that_does_not_fit_changes_nothing(bench, change, reason):
    model = {k: v for k, v in (exported(bench.hub) | change).items() if v is not None}
    with pytest.raises(BadInput, match=reason):
        silo.take_result(bench.hub, None, model)
    assert (slots(bench.hub)["global"], rows(bench.hub, "facts", key="flower")) == (0, [])


def test_frozen_weights_go_back_as_they_came_and_must_be_the_fleets(tmp_path):
    model = "nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3))"
    bench = Bench(tmp_path, recipe_of(model))
    start = exported(bench.hub)
    send(bench, bench.agent(), bench.hub)
    changed, _ = silo.contribute(bench.hub, None, start)
    same = {name for name in start if np.array_equal(start[name], changed[name])}
    assert same == {"0.weight", "0.bias"}
    with pytest.raises(BadInput, match="frozen"):
        silo.take_result(bench.hub, None, moved(start, 0.1))


def add_window(hub):
    with hub.write() as tx:
        windows.add(tx, [(Always(), Radio(9600))])


@pytest.mark.parametrize(
    "restrict",
    [
        add_window,
        lambda hub: emcon.set_standing(hub.orders, SILENT),
        lambda hub: emcon.set_standing(hub.orders, RESTRICTED),
        lambda hub: emcon.add_order(hub.orders, SILENT, Once(2e9, 2e9 + 60)),
        lambda hub: (hub.paths.emcon / "orders.json").unlink(),
    ],
    ids=["window", "silent", "restricted", "an order to come", "unreadable orders"],
)
def test_windows_and_emcon_orders_shut_the_bridge(bench, restrict):
    start = exported(bench.hub)
    send(bench, bench.agent(), bench.hub)
    restrict(bench.hub)
    for visit in (silo.contribute, silo.take_result):
        with pytest.raises(Refused, match="Flower's traffic"):
            visit(bench.hub, None, moved(start, 1))
    assert slots(bench.hub)["global"] == 0


def test_only_a_top_hub_is_a_silo(bench, cli):
    command = "hub", "flower", "--superlink", "127.0.0.1:1"
    assert "only the top hub" in cli(bench.relay(), *command, status=3)
    assert "for a hub" in cli(bench.agent(), *command, status=2)


def test_a_result_that_fails_on_the_held_out_set_is_withheld_once(tmp_path):
    bench = Bench(tmp_path, holdout=blobs(300))
    good = {"weight": 3 * np.eye(3, 8, dtype="f4"), "bias": np.zeros(3, "f4")}

    def offer(model):
        silo.take_result(bench.hub, lambda: recipes.learner_of(bench.hub), model)
        return slots(bench.hub)["global"]

    bad = {name: -values for name, values in good.items()}
    assert [offer(good), offer(bad), offer(bad), offer(moved(good, 0.1))] == [1, 1, 1, 2]
    (alert,) = rows(bench.hub, "alerts")
    assert alert.message.startswith("Flower's result was withheld, because accuracy")
    assert distance(exported(bench.hub), good) == pytest.approx(0.1, abs=step(bench.hub) / 2)
