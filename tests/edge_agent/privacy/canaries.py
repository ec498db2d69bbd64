"""Canary records, taken through the real training path and looked for in what the hub receives.

Canary n has a gradient of a thousand clip norms, on weight n and no other. So one agent holds many
canaries, and each is a trial of its own. Half are absent in the sense of zero-out adjacency: their
label is class 0, of which the model is certain, so they are counted and sampled and add nothing.
"""

import math
import os
import shutil
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np

from edge_agent.learning import Stock
from edge_agent.tiers import Tier
from edge_agent.training.clipping.clipper import ONE_AT_A_TIME, ONE_PASS
from edge_agent.worker import recipes
from tests.support import Bench, changes_received, start_training, statement, train

LOOKUP, CHAIN, FEATURES = "lookup", "chain", "kept features"
# Not 1, so that leaving it out of the noise or of the clipping shows.
CLIP_NORM = 2.0
_LOUDNESS = 1000 * CLIP_NORM
_LEARNING_RATE = 1e-3

_RECIPE = """
import os
import torch
from torch import nn

def fixed(weight, bias=None):
    layer = nn.Linear(*reversed(weight.shape), bias=bias is not None)
    layer.load_state_dict({{"weight": weight}} | ({{}} if bias is None else {{"bias": bias}}))
    return layer.requires_grad_(False)

class Lookup(nn.Embedding):
    def forward(self, x):
        return super().forward(x[:, 0]) * {loudness} * float(os.environ.get("CANARY_SIGN", 1))

class Unchained(nn.Module):
    def forward(self, x):
        return x * 1

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() >= 0 else -x

def build_model():
    side, columns = {side}, {columns}
    table = nn.Linear(side, columns, bias=False)
    certain = fixed(torch.eye(columns + 1)[:, 1:], 1e4 * torch.eye(columns + 1)[0])
    return nn.Sequential({layers}, certain)
"""
_LAYERS = {
    LOOKUP: "Lookup(side, 1, _weight=torch.zeros(side, 1))",
    CHAIN: "table",
    ONE_PASS: "Unchained(), table",
    ONE_AT_A_TIME: "Branching(), table",
    FEATURES: "*(fixed(torch.eye(side)) for _ in range(8)), table",
}


@dataclass(frozen=True)
class Plan:
    """One agent's life. Its canaries are shared equally between `tiers`, a block for each.

    With `steered`, the model turns every gradient round between runs, as a hostile hub's could.
    Fresh noise hides that as well as anything else, but noise that is used twice cancels.
    """

    tiers: tuple[Tier, ...] = (Tier.TOP_SECRET,)
    path: str = LOOKUP
    canaries: int = 2**16
    runs: int = 2
    steps: int = 2
    sampled: float = 1.0
    uplink_step: float = 0.05
    interrupted: bool = False
    steered: bool = False


class Trials(NamedTuple):
    """One block's scores, in standard deviations of the noise charged for, and its claim."""

    present: np.ndarray
    absent: np.ndarray
    ceiling: float
    delta: float


class Audit:
    """Canaries are planted once. Each life starts from a copy of the hub and the agent."""

    def __init__(self, folder, plan):
        self._plan = plan
        side = plan.canaries if plan.path == LOOKUP else math.isqrt(plan.canaries)
        source = _RECIPE.format(
            side=side, columns=plan.canaries // side, layers=_LAYERS[plan.path], loudness=_LOUDNESS
        )
        training = {"learning_rate": _LEARNING_RATE, "clip_norm": CLIP_NORM, "steps": plan.steps}
        self._bench = bench = Bench(
            folder / "planted",
            source,
            privacy={"runs_per_record": plan.runs},
            training=training | {"batch_size": round(plan.sampled * plan.canaries)},
            codec={"uplink_step": plan.uplink_step},
        )
        home = bench.agent()
        self._present = np.random.default_rng(0).permutation(plan.canaries) % 2 == 0
        self._shares = np.array_split(np.arange(plan.canaries), len(plan.tiers))
        for tier, canaries in zip(plan.tiers, self._shares, strict=True):
            labels = (1 + canaries // side) * self._present[canaries]
            added = bench.add(home, _inputs(plan.path, canaries, side), labels, tier)
            assert added["added"] == len(canaries)
        assert _path_taken(home) == (ONE_PASS if plan.path == LOOKUP else plan.path)
        home.close()
        bench.hub.close()

    def trials(self, lives=1):
        """For each tier."""
        found = [self._life() for _ in range(lives)]
        scores, blocks = np.array([each for each, _ in found]), found[0][1]
        return {
            block["tier"]: Trials(
                scores[:, canaries[self._present[canaries]]].ravel(),
                scores[:, canaries[~self._present[canaries]]].ravel(),
                block["epsilon_ceiling"],
                block["delta"],
            )
            for block, canaries in zip(blocks, self._shares, strict=True)
        }

    def _life(self):
        """Train until the ledger refuses. A canary's score is how far its weight was moved."""
        bench, signs = self._bench, []
        for name in ("hub", "truck"):
            shutil.copytree(bench.folder / name, bench.folder / "life" / name)
        hub, home = bench.home("life/hub"), bench.home("life/truck")
        while any(block["runs_left"] for block in statement(home)):
            signs.append((-1) ** len(signs) if self._plan.steered else 1)
            with mock.patch.dict(os.environ, CANARY_SIGN=str(signs[-1])):
                if self._plan.interrupted:
                    self._interrupt(home)
                train(home)
        bench.carry(home, hub)
        moved = np.dot(signs, changes_received(hub))
        blocks = statement(home)
        hub.close()
        home.close()
        shutil.rmtree(bench.folder / "life")
        return moved / _charged_noise(blocks), blocks

    def _interrupt(self, home):
        """Before every step but the first, and each time with one step more made than saved."""
        for _ in range(self._plan.steps - 1):
            steps = start_training(home)
            next(steps)
            self._bench.clock.advance(60)
            next(steps)
            steps.close()


def _inputs(path, canaries, side):
    if path == LOOKUP:
        return np.stack([canaries, np.full_like(canaries, 2)], axis=1)  # 2: these are not pixels
    # Records that share an input differ in its size, or they would count as one.
    return np.eye(side, dtype="f4")[canaries % side] * (_LOUDNESS + canaries[:, None] // side)


def _path_taken(home):
    with home.read() as tx:
        stocks = Stock.all_present(home.paths.records, tx)
    route, clipper = recipes.learner_of(home).examine(stocks)
    return FEATURES if route.split else CHAIN if clipper.chain else clipper.name


def _charged_noise(blocks):
    """Of the sum of all updates. The blocks share every run, and the runs are alike."""
    runs = blocks[0]["runs"]
    batch = sum(block["records"] * block["runs"][0]["sample_rate"] for block in blocks)
    variance = sum(run["steps"] * run["noise_multiplier"] ** 2 for run in runs)
    return _LEARNING_RATE * CLIP_NORM * math.sqrt(variance) / batch
