"""Kept features change how long a run takes, and nothing else."""

import errno
import os
import shutil

import numpy as np
import pytest

from edge_agent.agent import data
from edge_agent.learning import Stock
from edge_agent.privacy.randomness import Randomness
from edge_agent.tiers import Tier
from edge_agent.training import routes
from edge_agent.training.features.split import Backbone
from edge_agent.worker import recipes
from edge_agent.worker.check import check
from edge_agent.worker.runs import to_the_end
from store import features
from tests.support import Bench, blobs, rows, start_training, train, weights

FROZEN = """
import numpy as np, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 30)
        self.body, self.head = nn.Sequential(*layers).requires_grad_(False), nn.Linear(30, 3)

    def forward(self, x):
        return self.head(self.body(x).relu())

def build_model():
    return Model()
"""
RECORDS = 200


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, FROZEN, training={"batch_size": 64, "steps": 4})


@pytest.fixture
def home(bench):
    home = bench.agent(records=RECORDS)
    train(home)
    return home


@pytest.fixture
def computed(monkeypatch):
    """Called, it says how many records' features were computed since, leaving out made-up ones."""
    counts, call = [], Backbone.__call__

    def counting(self, inputs):
        counts.append(int(((inputs < 0).any(1) | (inputs > 255).any(1)).sum()))
        return call(self, inputs)

    monkeypatch.setattr(Backbone, "__call__", counting)
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def files(home):
    return sorted(home.paths.records.glob("*.features"))


def outcome(home, *, whole=False):
    """The change that a new worker makes from fixed randomness, and then each record's loss."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipes, "Randomness", lambda key: Randomness(bytes(32)))
        if whole:
            patch.setattr(routes, "find_split", lambda *_: None)
        learner = recipes.learner_of(home)
        with home.read() as tx:
            stocks = Stock.all_present(home.paths.records, tx)
        run, base = rows(home, "runs")[0], weights(home)
        descent = learner.descend(run, [(each, 0.3) for each in stocks], base, 0 * base)
        for _ in range(run.steps):
            descent.step()
        scores = learner.score(base + descent.change(), stocks, 1000)
    return np.concatenate([descent.change(), scores.losses])


def assert_as_without_features(home):
    np.testing.assert_allclose(outcome(home), outcome(home, whole=True), rtol=1e-4, atol=1e-5)


def finding(home):
    findings = check(home, recipes.learner_of(home))["findings"]
    return next(each["message"] for each in findings if each["topic"] == "features")


def rejoin(bench, home, source):
    bench.recipe.write_text(source)
    recipes.join(home, bench.folder / "truck.grant", bench.recipe)


def test_after_the_first_run_neither_training_nor_a_trial_computes_features(bench, home, computed):
    bench.round(home)
    assert rows(home, "versions", number=1)[0].note.startswith("accuracy")
    assert_as_without_features(home)
    assert computed() == 0
    (file,) = files(home)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "120" in finding(home)


def test_records_that_moved_to_another_block_are_not_served_from_the_old_one(bench):
    home, (x, y) = bench.agent(records=100), blobs(100, seed=9)
    train(home)
    bench.add(home, x, y)
    outcome(home)
    assert bench.add(home, x[:40], y[:40], Tier.SECRET)["tightened"] == 40
    assert len(outcome(home)) == len(weights(home)) + 200
    assert_as_without_features(home)


def test_removing_a_block_erases_its_features_and_no_others(bench, home):
    (first,) = files(home)
    bench.add(home, *blobs(100, seed=9))
    train(home)
    (second,) = set(files(home)) - {first}
    data.remove(home, 1)
    assert files(home) == [second]


def test_a_block_removed_during_a_run_leaves_no_features(bench):
    home = bench.agent(records=RECORDS)
    steps = start_training(home)
    next(steps)
    data.remove(home, 1)
    to_the_end(steps)
    assert list(home.paths.records.iterdir()) == []


def test_a_block_removed_just_before_its_features_are_started_leaves_none(bench):
    home = bench.agent(records=RECORDS)
    learner, stock = recipes.learner_of(home), Stock.of(home.paths.records, rows(home, "blocks")[0])
    learner.fit(stock)
    data.remove(home, 1)
    learner.examine([stock])
    assert list(home.paths.records.iterdir()) == []


def test_a_new_recipe_replaces_them(bench, home):
    old = files(home)
    rejoin(bench, home, FROZEN + "def prepare(record): return record.clamp(max=2.5)")
    assert_as_without_features(home)
    assert len(files(home)) == 1
    assert files(home) != old


def test_a_grant_with_other_frozen_weights_replaces_them(bench, home, tmp_path):
    old, other = (
        files(home),
        Bench(tmp_path / "other", FROZEN.replace("Tanh(),", "Tanh(), *[nn.Linear(9, 9)][:0],")),
    )
    shutil.copy(bench.folder / "truck.request", other.folder)
    other.recipe = bench.recipe
    other.enrol(home)
    assert_as_without_features(home)
    assert len(files(home)) == 1
    assert files(home) != old


def test_a_change_in_a_file_that_the_recipe_opens_replaces_them(bench, home, tmp_path):
    gain = tmp_path / "gain"
    gain.write_text("1")
    rejoin(bench, home, FROZEN + f"G = int(open('{gain}').read())\ndef prepare(x): return x * G")
    before = outcome(home)
    gain.write_text("2")
    assert_as_without_features(home)
    assert not np.allclose(outcome(home), before)


@pytest.mark.parametrize(
    "prepare",
    [
        "record + torch.randn(8)",
        "record.flip(0) if np.random.random() < 1e-6 else record",
        "record.flip(0) if np.random.default_rng().random() < 0.5 else record",
    ],
)
def test_a_random_prepare_gets_none(bench, home, prepare):
    rejoin(bench, home, FROZEN + f"def prepare(record): return {prepare}")
    train(home)
    assert files(home) == []
    assert "in every step" in finding(home)


def test_a_prepare_that_is_random_only_for_real_records_stays_random(bench, home):
    rejoin(bench, home, FROZEN + "def prepare(x): return x + torch.randn(8) if x.min() < 0 else x")
    assert not np.allclose(outcome(home), outcome(home), atol=1e-3)


def test_a_record_that_cannot_be_prepared_is_left_out(bench, home):
    rejoin(bench, home, FROZEN + "def prepare(x): return x[:1] if x[7] > 0.9 else x")
    assert len(outcome(home)) < len(weights(home)) + RECORDS
    assert_as_without_features(home)


def test_a_record_that_makes_the_backbone_raise_costs_only_itself(tmp_path):
    words = "nn.Embedding(9, 8), nn.Flatten(), nn.Linear(64, 256),"
    bench = Bench(tmp_path, FROZEN.replace("nn.Linear(8, 256),", words))
    home, x = bench.agent(), np.random.default_rng(0).integers(9, size=(100, 8))
    x[50, 0] = 99
    bench.add(home, x, x[:, 1] % 3)
    train(home)
    assert len(outcome(home)) == len(weights(home)) + 99


DAMAGE = {
    "one bit": lambda b: b[:9000] + bytes([b[9000] ^ 1]) + b[9001:],
    "zeros": lambda b: b[:4096] + bytes(4096) + b[8192:],
    "rows out of place": lambda b: b[:272] + b[408:] + b[272:408],
    "noise": lambda b: os.urandom(len(b)),
    "cut short": lambda b: b[: len(b) // 2],
    "empty": lambda b: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_nothing_and_is_mended(home, computed, damage):
    expected, (file,) = outcome(home), files(home)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    np.testing.assert_allclose(outcome(home), expected, rtol=1e-4, atol=1e-5)
    assert computed() > 0
    outcome(home)
    assert computed() == 0


@pytest.mark.parametrize("call", ["pwrite", "truncate"])
def test_a_full_disk_changes_nothing(home, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = outcome(home)
    files(home)[0].unlink()
    monkeypatch.setattr(os, call, full)
    np.testing.assert_allclose(outcome(home), expected, rtol=1e-4, atol=1e-5)


def test_they_keep_to_their_allowance_and_serve_the_records_that_fit(home, computed, monkeypatch):
    expected = outcome(home)
    monkeypatch.setattr(features, "MOST_BYTES", 10_000)
    np.testing.assert_allclose(outcome(home), expected, rtol=1e-4, atol=1e-5)
    assert 9000 < files(home)[0].stat().st_size <= 10_000
    assert computed() > 0


def test_they_give_way_as_the_disk_fills(home, monkeypatch):
    size, usage = files(home)[0].stat().st_size, shutil.disk_usage(home.paths.records)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    train(home)
    assert sum(file.stat().st_size for file in files(home)) < size / 3


def test_the_blocks_in_a_run_take_the_room_of_those_that_are_not(bench, home, monkeypatch):
    (old,) = files(home)
    monkeypatch.setattr(features, "MOST_BYTES", old.stat().st_size + 1000)
    bench.add(home, *blobs(100, seed=9))
    assert train(home, planned=True)["records"] == 100
    assert len(files(home)) == 1
    assert not old.exists()
