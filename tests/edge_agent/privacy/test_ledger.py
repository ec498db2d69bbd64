import json

import numpy as np
import pytest
from opacus.accountants import RDPAccountant

from edge_agent.agent import data
from edge_agent.agent import enrol as agent_enrol
from edge_agent.errors import Refused
from edge_agent.learning import Stock
from edge_agent.privacy import budget, calibration, ledger
from edge_agent.steering import change_setting
from edge_agent.tiers import Tier
from edge_agent.worker.recipes import learner_of
from tests.support import Bench, blobs, rows, statement, train, weights


def recomputed(block):
    accountant = RDPAccountant()
    accountant.history = [
        (r["noise_multiplier"], r["sample_rate"], r["steps"]) for r in block["runs"]
    ]
    return accountant.get_epsilon(block["delta"])


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, privacy={"runs_per_record": 3}, training={"steps": 2})


@pytest.fixture
def spent(bench):
    home = bench.agent()
    bench.add(home, *blobs(400), Tier.SECRET)
    for _ in range(3):
        train(home)
    return home


def test_the_arithmetic_matches_an_independent_accountant(cases):
    for case in json.loads((cases / "accountant.json").read_text()):
        costs = [
            calibration.cost(r["sample_rate"], r["noise_multiplier"], r["steps"])
            for r in case["runs"]
        ]
        total = list(np.sum(costs, axis=0))
        assert budget.epsilon_of(total, case["delta"]) == pytest.approx(
            case["epsilon_rdp"], rel=0.005
        )
        for order, expected in case["rdp_at_order"].items():
            assert budget.at_order(total, int(order)) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize(
    ("epsilon", "order", "total"), [(1, 18, 0.549949), (3, 8, 1.785891), (8, 4, 4.912138)]
)
def test_each_ceiling_has_one_order_and_budget(epsilon, order, total):
    assert budget.best_order(epsilon, 1e-5) == order
    assert budget.renyi_budget(epsilon, 1e-5, order) == pytest.approx(total, abs=1e-6)


def test_a_block_lasts_its_runs_and_then_training_is_refused(spent):
    with pytest.raises(Refused, match="budget"):
        train(spent)
    (block,) = statement(spent)
    assert (block["state"], len(block["runs"])) == ("retired", 3)
    assert 2.95 < block["epsilon_spent"] <= 3
    assert recomputed(block) == pytest.approx(block["epsilon_spent"], rel=0.005)


def test_the_ledger_itself_refuses_a_charge_past_the_ceiling(spent):
    small = ledger.Charge(1, 0.01, calibration.cost(0.01, 5.0, 10))
    with pytest.raises(Refused, match="ceiling"), spent.write() as tx:
        ledger.charge(tx, spent.settings(tx).privacy, 1, [small])


def test_more_runs_in_the_settings_bring_no_more_budget(spent):
    change_setting(spent, "privacy.runs_per_record", "1000")
    with pytest.raises(Refused):
        train(spent)


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("tier", list(Tier))
def test_records_that_come_again_get_no_new_budget(bench, spent, tier, removed):
    if removed:
        data.remove(spent, 1)
    x, y = blobs(400)
    bench.add(spent, x[::-1].astype("f8"), (y + 1) % 3, tier)
    with pytest.raises(Refused):
        train(spent)
    assert {len(block["runs"]) for block in statement(spent)} == {3}


def test_only_the_new_part_of_a_file_is_added(bench, spent):
    (x, y), (more, labels) = blobs(400), blobs(50, seed=9)
    report = bench.add(spent, np.concatenate([x, more, more]), np.concatenate([y, labels, labels]))
    assert (report["added"], report["duplicates"]) == (50, 450)
    assert train(spent)["records"] == 50


def test_removed_records_are_erased_and_return_with_what_they_had_left(bench):
    home = bench.agent()
    bench.add(home, *blobs(400), Tier.SECRET)
    train(home)
    data.remove(home, 1)
    assert list(home.paths.records.iterdir()) == []
    bench.add(home, *blobs(400), Tier.UNCLASSIFIED)
    (block,) = statement(home)
    assert (block["tier"], block["runs_left"], len(block["runs"])) == ("secret", 2, 1)


def test_a_stricter_tier_tightens_unused_records_and_retires_used_ones(bench):
    home, (x, y) = bench.agent(), blobs(400)
    bench.add(home, x, y, Tier.UNCLASSIFIED)
    assert bench.add(home, x[:100], y[:100], Tier.SECRET)["tightened"] == 100
    assert train(home)["records"] == 400
    assert bench.add(home, x[50:150], y[50:150], Tier.TOP_SECRET)["retired"] == 100
    assert train(home)["records"] == 300


def test_a_record_that_left_its_block_is_never_sampled_from_it(bench):
    home, (x, y) = bench.agent(), blobs(20)
    bench.add(home, x, y, Tier.UNCLASSIFIED)
    bench.add(home, x[:15], y[:15], Tier.SECRET)
    stock = Stock.of(home.paths.records, rows(home, "blocks", id=1)[0])
    assert len(learner_of(home).score(weights(home), [stock], 100).scores) == 5


def test_tiers_share_a_run_at_rates_of_their_own(bench):
    home = bench.agent()
    for seed, tier in enumerate(Tier):
        bench.add(home, *blobs(600, seed), tier)
    for _ in range(3):
        train(home)
    blocks = statement(home)
    rates = [block["runs"][0]["sample_rate"] for block in blocks]
    assert rates == sorted(rates, reverse=True)
    assert 256 <= 600 * sum(rates) <= 4 * 256
    assert min(rates) > max(rates) / 20
    for block in blocks:
        assert (
            0.6 * block["epsilon_ceiling"] < recomputed(block) <= block["epsilon_ceiling"] * 1.0001
        )


def test_many_tiny_blocks_get_the_noise_of_one_large_block(bench):
    whole, pieces, (x, y) = bench.agent("whole"), bench.agent("pieces"), blobs(600)
    bench.add(whole, x, y)
    for start in range(0, 600, 20):
        bench.add(pieces, x[start : start + 20], y[start : start + 20])
    assert train(pieces)["noise_multiplier"] == train(whole)["noise_multiplier"]


@pytest.mark.parametrize(
    ("tier", "records", "batch"),
    [(Tier.SECRET, 500, 64), (Tier.TOP_SECRET, 500, 128), (Tier.SECRET, 49, 49)],
)
def test_the_expected_batch_has_a_floor(tmp_path, tier, records, batch):
    home = Bench(tmp_path, training={"batch_size": 4, "steps": 1}).agent(records=records, tier=tier)
    assert train(home)["expected_batch"] == pytest.approx(batch, rel=0.01)


def test_the_ledger_survives_new_keys_and_another_hub(bench, spent, tmp_path):
    other = Bench(tmp_path / "other", privacy={"runs_per_record": 100})
    agent_enrol.init(spent, "truck", other.folder / "truck.request", new_keys=True)
    other.enrol(spent)
    assert other.add(spent, *blobs(400))["added"] == 0
    with pytest.raises(Refused):
        train(spent)


def test_a_platform_may_be_stricter_than_its_fleet_but_not_looser(bench):
    home = bench.agent()
    for key, value in {"privacy.ceilings.top-secret": "2", "privacy.delta": "1e-3"}.items():
        with pytest.raises(Refused, match="never looser"):
            change_setting(home, key, value)
    home.save_settings({"privacy": {"ceilings": {"unclassified": 50, "secret": 0.5}}})
    for seed, tier in enumerate(Tier):
        bench.add(home, *blobs(10, seed), tier)
    assert [block["epsilon_ceiling"] for block in statement(home)] == [8, 0.5, 0.5]
