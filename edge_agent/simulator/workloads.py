"""What the simulated fleet learns: a real recipe on real data, or only a model's size."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from edge_agent.agent import data
from edge_agent.agent import enrol as agent_enrol
from edge_agent.codec.layout import Entry, Layout
from edge_agent.codec.tensors import frozen_digest
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.hub import enrol as hub_enrol
from edge_agent.learning import Learner, Scores, Stock
from edge_agent.node import enrolment, versions
from edge_agent.node.home import Home, is_hub
from edge_agent.relay import enrol as relay_enrol
from edge_agent.simulator.scenario import Model
from edge_agent.tiers import Tier
from edge_agent.training.datasets import Dataset, read_dataset
from edge_agent.training.learner import RecipeLearner
from edge_agent.training.recipe import Recipe
from edge_agent.worker import recipes
from edge_agent.worker.runs import released_noise
from store import models
from store.transaction import Row

_USUAL_RECORDS = 5000
_TESTED_SHARE = 0.15


class Workload(Protocol):
    def found(self, hub: Home, settings: dict[str, Any], authority: Path) -> None: ...

    def join(self, home: Home, grant: Path, hub_address: str) -> None: ...

    def learner(self, home: Home) -> Learner: ...

    def first_records(self, agent: int, to_come: int) -> int:
        """How many an agent starts with where the scenario does not say."""

    def add(self, home: Home, agent: int, records: range, tier: Tier) -> None:
        """The same range is always the same records."""

    def score(self, hub: Home) -> dict[str, float]: ...


class SizeOnly:
    """Updates are the noise that was charged for, which is nearly all that real ones are."""

    def __init__(self, parameters: int, seed: int) -> None:
        self._layout = Layout(
            (Entry("weight", (parameters,), "float32", True),), frozen_digest(b"")
        )
        self._generator = np.random.default_rng(seed)

    def found(self, hub: Home, settings: dict[str, Any], authority: Path) -> None:
        weights = np.zeros(self._layout.parameters, np.float32)
        hub_enrol.found(hub, settings, (self._layout, weights, b""), {}, authority)

    def join(self, home: Home, grant: Path, hub_address: str) -> None:
        with home.read() as tx:
            join = relay_enrol.join if is_hub(tx) else agent_enrol.join
        join(home, *enrolment.read_grant(grant, home.identity), None, hub_address)

    def learner(self, home: Home) -> Learner:
        return _NoiseLearner(self._generator)

    def first_records(self, agent: int, to_come: int) -> int:
        return _USUAL_RECORDS

    def add(self, home: Home, agent: int, records: range, tier: Tier) -> None:
        made = [hashlib.blake2b(b"%d" % number, digest_size=16).digest() for number in records]
        data.add(home, "simulated", tier, {}, made, lambda some: (made[index] for index in some))

    def score(self, hub: Home) -> dict[str, float]:
        return {}


class _NoiseLearner:
    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def examine(self, stocks: Sequence[Stock]) -> None:
        return None

    def descend(
        self, run: Row, rates: Sequence[tuple[Stock, float]], base: Floats, progress: Floats
    ) -> _NoiseDescent:
        noise = self._generator.standard_normal(len(base), np.float32)
        return _NoiseDescent(noise * np.float32(released_noise(run)), run.steps_done, run.steps)

    def score(self, values: Floats, stocks: Sequence[Stock], most: int) -> Scores:
        nothing = np.zeros(0, np.float32)
        return Scores("accuracy", nothing, nothing, bool(np.isfinite(values).all()))


class _NoiseDescent:
    def __init__(self, whole: Floats, done: int, steps: int) -> None:
        self._whole, self._done, self._steps = whole, done, steps

    def step(self) -> None:
        self._done += 1

    def change(self) -> Floats:
        return self._whole * np.float32(math.sqrt(self._done / self._steps))


class RealRecipe:
    """Each class is shared out among the agents by a Dirichlet draw."""

    def __init__(self, model: Model, agents: int, seed: int) -> None:
        assert model.recipe
        assert model.data
        self._file, self._model, self._seed = model.recipe, model, seed
        self._learners: dict[Path, RecipeLearner] = {}
        recipe, generator = Recipe.from_file(model.recipe), np.random.default_rng(seed)
        self._data = read_dataset(recipe, model.data, model.label, None)
        order = generator.permutation(len(self._data))
        if model.test_data:
            self._test = read_dataset(recipe, model.test_data, model.label, self._data.columns)
        else:
            tested, order = np.split(order, [math.ceil(_TESTED_SHARE * len(order))])
            self._test = _part(self._data, tested)
        if len(order) < agents:
            raise BadInput(f"{model.data} has too few records for {agents} agents")
        targets = self._data.targets[order]
        owners = generator.integers(agents, size=len(order))
        if targets.ndim == 1 and (recipe.classes or recipe.own_loss is None):
            for label in np.unique(targets):
                shares = generator.dirichlet(np.full(agents, model.dirichlet))
                owners[targets == label] = generator.choice(
                    agents, (targets == label).sum(), p=shares
                )
        self._shards = [order[owners == agent] for agent in range(agents)]

    def found(self, hub: Home, settings: dict[str, Any], authority: Path) -> None:
        holdout, label = self._model.holdout, self._model.label
        recipes.found(hub, self._file, settings, holdout, label, authority, self._seed)

    def join(self, home: Home, grant: Path, hub_address: str) -> None:
        recipes.join(home, grant, self._file, hub_address)

    def learner(self, home: Home) -> RecipeLearner:
        if home.paths.folder not in self._learners:
            self._learners[home.paths.folder] = recipes.learner_of(home)
        return self._learners[home.paths.folder]

    def first_records(self, agent: int, to_come: int) -> int:
        return max(0, len(self._shards[agent]) - to_come)

    def add(self, home: Home, agent: int, records: range, tier: Tier) -> None:
        if len(chosen := self._shards[agent][records.start : records.stop]):
            recipes.add_dataset(
                home, self.learner(home), _part(self._data, chosen), "simulated", tier
            )

    def score(self, hub: Home) -> dict[str, float]:
        with hub.read() as tx:
            weights = versions.load(tx, models.newest(tx)).weights()
        found = self.learner(hub).score_dataset(weights, self._test)
        return {found.measure: found.summary}


def _part(dataset: Dataset, indices: Any) -> Dataset:
    whole = dataset.sources
    sources = whole[indices] if isinstance(whole, np.ndarray) else [whole[i] for i in indices]
    return replace(dataset, sources=sources, targets=dataset.targets[indices])
