"""The hub's own labelled records, on which it measures versions and updates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from edge_agent.codec.uplink import Floats
from edge_agent.learning import Judge, Learner, Scores, Stock
from edge_agent.node import versions
from edge_agent.node.home import Home
from store import models, schema
from store.transaction import Transaction


@dataclass(frozen=True)
class HeldOut:
    home: Home
    stock: Stock
    make_learner: Callable[[], Learner]

    @classmethod
    def of(cls, home: Home, make_learner: Callable[[], Learner]) -> HeldOut | None:
        with home.read() as tx:
            holdout = tx.fact("holdout")
        return holdout and cls(home, Stock.held_out(home.paths.records, holdout), make_learner)

    @cached_property
    def learner(self) -> Judge:
        """A held-out set is read by a recipe, so its learner is never a stand-in."""
        return cast(Judge, self.make_learner())

    @cached_property
    def newest(self) -> Scores:
        """The scores of the version that was newest when this was first asked."""
        with self.home.read() as tx:
            weights = versions.load(tx, models.newest(tx)).weights()
        return self.score(weights)

    def score(self, weights: Floats) -> Scores:
        return self.learner.score(weights, [self.stock], self.stock.size)


def keep_scores(tx: Transaction, number: int, found: Scores) -> None:
    tx.set_fact("measure", found.measure)
    classes = class_scores(found, tx.fact("classes"))
    tx.update(schema.versions, {"number": number}, score=found.summary, class_scores=classes)


def class_scores(found: Scores, names: list[str] | None) -> list[list[Any]] | None:
    """Each class's name, records and mean score."""
    if found.labels is None:
        return None
    labels, places, counts = np.unique(found.labels, return_inverse=True, return_counts=True)
    means = np.bincount(places, found.scores) / counts
    named = dict(enumerate(names or ()))
    return [
        [named.get(label, str(label)), count, mean]
        for label, count, mean in zip(labels.tolist(), counts.tolist(), means.tolist(), strict=True)
    ]
