"""How records reach the loss: through the whole model, or as kept features through its head."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import nn

from edge_agent.codec.layout import Layout
from edge_agent.learning import Stock
from edge_agent.training.features.keeping import FeatureSource, probe_of
from edge_agent.training.features.split import Split, find_split
from edge_agent.training.feeding import SYNTHETIC_RECORDS, Feeder
from edge_agent.training.forms import Form
from edge_agent.training.recipe import Recipe
from edge_agent.training.sources import Source
from store import features


@dataclass(frozen=True)
class Route:
    """`module` takes the batches of `sources`, of which there is one for each stock."""

    module: nn.Module
    sources: Sequence[Source]
    split: Split | None = None


class Router:
    def __init__(self, recipe: Recipe, model: nn.Module, layout: Layout) -> None:
        self._recipe, self._model = recipe, model
        identity = layout.frozen_digest + recipe.stored["source"].encode()
        self._key = hashlib.blake2b(identity, digest_size=8).hexdigest()
        self._splits: dict[object, Split | None] = {}
        self._probes: dict[Form, NDArray[Any] | None] = {}

    def route(self, stocks: Sequence[Stock], feeders: Sequence[Feeder]) -> Route:
        """This also trims the features on disk to their allowance, and erases outdated ones."""
        if not stocks:
            return Route(self._model, [])
        folder, pairs = stocks[0].path.parent, list(zip(stocks, feeders, strict=True))
        split = self._split_for(feeders)
        if split is None:
            features.share_out(folder, self._key, [])
            return Route(self._model, [Source(*pair) for pair in pairs])
        sources = [
            FeatureSource(stock, feeder, split.backbone, probe, self._key)
            for stock, feeder in pairs
            if (probe := self._probes[feeder.form]) is not None
        ]
        features.share_out(folder, self._key, [source.file for source in sources])
        for source in sources:
            source.discard_if_outdated()
        return Route(split.head, sources, split)

    def _split_for(self, feeders: Sequence[Feeder]) -> Split | None:
        """A trace is of one shape of input, so blocks that differ in theirs get none."""
        kind, *others = {(each.shape, each.whole_inputs) for each in feeders}
        if others:
            return None
        if kind not in self._splits:
            synthetic = feeders[0].synthetic(SYNTHETIC_RECORDS)
            self._splits[kind] = find_split(self._model, self._recipe.loss, *synthetic)
        if (split := self._splits[kind]) is None:
            return None
        for feeder in feeders:
            if feeder.form not in self._probes:
                self._probes[feeder.form] = probe_of(feeder, split.backbone)
        return None if any(self._probes[each.form] is None for each in feeders) else split
