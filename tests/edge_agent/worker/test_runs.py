import math

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats

from edge_agent.agent import data, updates
from edge_agent.errors import BadInput, Refused
from edge_agent.learning import Stock
from edge_agent.steering import change_setting, set_paused, steer_bundle
from edge_agent.tiers import Tier
from edge_agent.training.recipe import Recipe
from edge_agent.worker import recipes
from edge_agent.worker.runs import to_the_end
from store.outbox import State
from tests.support import (
    Bench,
    blobs,
    changes_received,
    plan,
    recipe_of,
    rows,
    slots,
    start_training,
    statement,
    train,
    weights,
)

WIDE = recipe_of("nn.Linear(20_000, 3, bias=False)")


def released(bench, home):
    """The newest update as the hub reads it off the wire."""
    bench.carry(home, bench.hub)
    return changes_received(bench.hub)[-1]


def one_live_feature(count):
    """Every weight but three has no gradient, so all that moves it is noise."""
    x = np.zeros((count, 20_000), "f4")
    x[:, 0] = 1 + np.arange(count)
    return x, np.arange(count) % 3


def charged_noise(home, learning_rate, clip_norm):
    (block,) = statement(home)
    run = block["runs"][-1]
    batch = run["sample_rate"] * block["records"]
    return learning_rate * run["noise_multiplier"] * clip_norm * math.sqrt(run["steps"]) / batch


def wide_bench(folder, uplink_step=0.05, **training):
    fixed = {"learning_rate": 0.5, "clip_norm": 2.0, "proximal_mu": 0, "steps": 6, "batch_size": 64}
    return Bench(folder, WIDE, training=fixed | training, codec={"uplink_step": uplink_step})


def test_released_updates_carry_the_noise_that_was_charged_for(tmp_path):
    bench = wide_bench(tmp_path)
    home = bench.agent()
    bench.add(home, *one_live_feature(200))
    samples = []
    for _ in range(2):
        train(home)
        noise = released(bench, home).reshape(3, -1)[:, 1:].ravel() / charged_noise(home, 0.5, 2.0)
        # With 60,000 values, 2% is seven standard errors.
        assert noise.std() == pytest.approx(1, rel=0.02)
        assert abs(noise.mean()) < 0.03
        assert abs(stats.kurtosis(noise)) < 0.15
        samples.append(noise)
    assert abs(np.corrcoef(*samples)[0, 1]) < 0.03


def test_each_step_of_a_small_model_gets_noise_of_its_own(tmp_path):
    training = {"learning_rate": 0.5, "clip_norm": 2.0, "proximal_mu": 0, "steps": 20}
    small = recipe_of("nn.Linear(3001, 3, bias=False)")
    bench = Bench(tmp_path, small, training=training, codec={"uplink_step": 0.05})
    home, (x, y) = bench.agent(), one_live_feature(200)
    bench.add(home, x[:, :3001], y)
    train(home)
    noise = released(bench, home).reshape(3, -1)[:, 1:]
    assert noise.std() == pytest.approx(charged_noise(home, 0.5, 2.0), rel=0.04)


def test_the_default_codec_rounds_noise_of_the_charged_size(tmp_path):
    bench = wide_bench(tmp_path, uplink_step=3)
    home = bench.agent()
    bench.add(home, *one_live_feature(200))
    train(home)
    # A first update's step is 2, which a value must reach to within 0.58.
    assert np.mean(released(bench, home) != 0) == pytest.approx(2 * stats.norm.sf(1.42), abs=0.01)


def test_default_settings_settle_on_an_easy_regression(tmp_path):
    network = "nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))"
    bench = Bench(tmp_path, recipe_of(network, "def loss(out, y): return (out[:, 0] - y) ** 2"))
    home, x = bench.agent(), np.random.default_rng(0).normal(size=(8000, 3)).astype("f4")
    bench.add(home, x, x[:, 0] / 2)
    train(home)
    moved = weights(home) + released(bench, home)
    with home.read() as tx:
        stocks = Stock.all_present(home.paths.records, tx)
    assert recipes.learner_of(home).score(moved, stocks, 1000).summary < 0.05


def test_a_crashed_run_resumes_with_one_charge_and_no_more_steps(tmp_path):
    bench = wide_bench(tmp_path)
    home = bench.agent()
    bench.add(home, *one_live_feature(200))
    steps = start_training(home)
    next(steps)
    assert len(rows(home, "charges")) == 1
    for _ in range(3):
        bench.clock.advance(20)
        next(steps)
    steps.close()
    assert rows(home, "outbox") == []

    assert len(list(start_training(bench.home("truck")))) == 3
    assert len(rows(home, "charges")) == 1
    assert "training" not in slots(home)
    assert released(bench, home).std() == pytest.approx(charged_noise(home, 0.5, 2.0), rel=0.02)


def test_steps_with_an_empty_batch_get_their_noise_too(tmp_path):
    bench = wide_bench(tmp_path)
    home = bench.agent()
    bench.add(home, *one_live_feature(200))
    steps = start_training(home)
    next(steps)
    data.remove(home, 1)
    to_the_end(steps)
    assert released(bench, home).std() == pytest.approx(charged_noise(home, 0.5, 2.0), rel=0.02)


def test_fedprox_holds_a_run_near_its_base(tmp_path):
    sizes = []
    for mu in (0, 100):
        bench = wide_bench(tmp_path / str(mu), proximal_mu=mu)
        home = bench.agent()
        bench.add(home, *one_live_feature(100))
        train(home)
        sizes.append(np.linalg.norm(released(bench, home)))
    assert 0 < sizes[1] < sizes[0] / 50


def test_a_fleet_learns_on_default_settings(bench):
    agents = [bench.agent(name, 1000) for name in ("a", "b")]
    for _ in range(3):
        bench.round(*agents)
    state, (x, y) = safetensors.torch.load_file(agents[0].paths.deployed), blobs(500, seed=77)
    assert np.mean((x @ state["weight"].numpy().T + state["bias"].numpy()).argmax(1) == y) > 0.95


def test_one_enormous_record_does_not_spoil_an_update(bench):
    home, (x, y) = bench.agent(), blobs(100)
    x[0] = 1e30
    bench.add(home, x, y)
    train(home)
    assert 0 < np.linalg.norm(released(bench, home)) < 100


ODD = """
import torch
from torch import nn

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)
        self.first, self.again, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.again.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor([True, False] * 4))

    def forward(self, x):
        hidden = self.norm(self.stem(x)) * self.mask
        return self.gain * self.head(self.again(self.first(hidden)))

def build_model():
    return Odd().to(torch.DTYPE)
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_every_kind_of_tensor_survives_a_round(tmp_path, dtype):
    bench = Bench(tmp_path, ODD.replace("DTYPE", dtype))
    home = bench.agent(records=300)
    change_setting(home, "deploy.tolerance", "1")
    before = safetensors.torch.load_file(home.paths.deployed)
    assert bench.round(home) == slots(home)["deployed"] == 1
    after, model = (
        safetensors.torch.load_file(home.paths.deployed),
        Recipe.from_file(bench.recipe).build(),
    )
    wanted = {name: (each.dtype, each.shape) for name, each in model.state_dict().items()}
    assert {name: (each.dtype, each.shape) for name, each in after.items()} == wanted
    for name in ("stem.weight", "mask", "norm.running_mean", "norm.num_batches_tracked"):
        assert torch.equal(after[name], model.state_dict()[name])
    assert torch.equal(after["again.weight"], after["first.weight"])
    assert not torch.equal(after["head.weight"], before["head.weight"])


def test_an_unsafe_model_is_refused_before_anything_is_charged(tmp_path):
    mixing = "nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=0))"
    home = Bench(tmp_path, recipe_of(mixing)).agent(records=100)
    with pytest.raises(BadInput):
        train(home)
    assert rows(home, "charges") == []


@pytest.mark.parametrize(("setting", "base"), [("finish", 0), ("restart", 1)])
def test_a_model_that_arrives_during_a_run(tmp_path, setting, base):
    bench = Bench(tmp_path, training={"on_new_model": setting})
    home, other = bench.agent(records=100), bench.agent("other", 100)
    steps = start_training(home)
    next(steps)
    bench.round(other)
    bench.carry(bench.hub, home)
    bench.clock.advance(2)
    assert 1 + len(list(steps)) == 12
    assert [row.base_version for row in rows(home, "outbox", kind="update")] == [base]
    assert len(rows(home, "charges")) == 1


def test_a_block_is_planned_once_for_each_version_unless_its_update_is_lost(bench):
    home = bench.agent(records=100)
    assert plan(home) == 0
    update = train(home, planned=True)["update"]
    assert plan(home) == math.inf
    steer_bundle(home, update, State.DROPPED)
    assert plan(home) == 6 * 3600
    with home.read() as tx:
        assert updates.residual(tx) is None


def test_new_data_trains_alone_until_two_updates_wait(bench):
    home = bench.agent(records=100)
    train(home, planned=True)
    bench.add(home, *blobs(70, seed=50))
    assert train(home, planned=True)["records"] == 70
    bench.add(home, *blobs(70, seed=51))
    assert plan(home) == math.inf
    steer_bundle(home, 1, State.HELD)
    assert plan(home) == math.inf


@pytest.mark.parametrize("step", [-(10**9), 10**7])
def test_a_clock_step_neither_hastens_nor_stalls_the_next_run(bench, step):
    home = bench.agent(records=100)
    bench.round(home)
    bench.clock.wall += step
    assert plan(home) == 6 * 3600


def test_pause_stops_a_planned_run_where_it_is_but_not_an_ordered_one(bench):
    home = bench.agent(records=100)
    steps = start_training(home, planned=True)
    next(steps)
    set_paused(home, True)
    bench.clock.advance(2)
    assert to_the_end(steps) is None
    assert plan(home) == math.inf
    assert len(list(start_training(home))) == 11


def test_a_veto_stops_training_before_it_costs_anything(bench):
    home = bench.agent(records=100)
    change_setting(home, "resources.veto_command", "echo too hot; exit 1")
    with pytest.raises(Refused, match="too hot"):
        train(home)
    assert train(home, planned=True) is None
    assert (plan(home), rows(home, "charges")) == (300, [])
    change_setting(home, "resources.veto_command", "true")
    assert train(home, planned=True)["steps"] == 12


def test_an_update_takes_the_strictest_tier_in_its_residual(bench):
    home = bench.agent(records=100, tier=Tier.SECRET)
    train(home)
    data.remove(home, 1)
    bench.add(home, *blobs(100, seed=5))
    train(home)
    assert [row.details["tier"] for row in rows(home, "outbox")] == ["secret", "secret"]
