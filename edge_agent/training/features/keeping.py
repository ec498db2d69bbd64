"""A block's batches as features: from disk where they are kept, and computed where they are not."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edge_agent.learning import Stock
from edge_agent.training.clipping.state import python_random_state
from edge_agent.training.features.split import Backbone
from edge_agent.training.feeding import Batch, Feeder
from edge_agent.training.gpu.placing import raise_if_machine_fault
from edge_agent.training.sources import Positions, Source
from store.features import FeatureFile

_PREPARED_AGAIN = 64
_PROBE_TOLERANCE = 1e-4
_FILLED_AT_ONCE = 1024


class FeatureSource(Source):
    """`probe` is the features of a made-up record. If it changes, so has the code behind them."""

    def __init__(
        self, stock: Stock, feeder: Feeder, backbone: Backbone, probe: NDArray[Any], key: str
    ) -> None:
        super().__init__(stock, feeder)
        self._backbone, self._probe = backbone, probe
        target = feeder.form.target_dtype, feeder.form.target_shape
        fields = [("features", probe.dtype, probe.shape), ("target", *target)]
        self.file = FeatureFile(stock.path, key, fields, stock.size)

    def discard_if_outdated(self) -> None:
        stored = self.file.probe()
        limit = _PROBE_TOLERANCE * np.linalg.norm(self._probe)
        if stored is None or not np.linalg.norm(stored["features"] - self._probe) <= limit:
            row = np.zeros(1, self.file.row)
            row["features"] = self._probe
            self.file.start(row)

    def batches(self, positions: Positions) -> Iterator[Batch]:
        with suppress(FileNotFoundError):
            for some in self._portions(positions, self._backbone.width):
                rows = self._rows(some)
                features = torch.from_numpy(rows["features"]).to(self.feeder.device)
                yield features, self.feeder.targets(rows["target"].copy())

    def fill(self, count: int) -> None:
        """Make sure of the next `count` records' features, so that later runs find them."""
        start, end = self.file.filled, min(self.file.filled + count, self.file.capacity)
        with suppress(FileNotFoundError):
            for first in range(start, end, _FILLED_AT_ONCE):
                positions = np.arange(first, min(end, first + _FILLED_AT_ONCE))
                for some in self._portions(positions, self._backbone.width):
                    self._rows(some)
        if end > start:
            self.file.note_filled(end)

    def _rows(self, positions: Positions) -> NDArray[np.void]:
        """Without the records that cannot be prepared, or that the backbone raises on."""
        rows, whole = self.file.read(positions)
        if whole.all():
            return rows
        for some in self._portions(positions[~whole], math.prod(self.feeder.shape or ())):
            computed, made = self._computed(some)
            places = np.searchsorted(positions, made)
            rows[places], whole[places] = computed, True
        return rows if whole.all() else rows[whole]

    def _computed(self, positions: Positions) -> tuple[NDArray[np.void], Positions]:
        values, targets = self._read(positions)
        chance = _random_state()
        inputs, prepared = self.feeder.inputs(values)
        features, good = self._features(inputs)
        kept = np.arange(len(positions))[prepared][good]
        rows = np.zeros(len(kept), self.file.row)
        rows["features"], rows["target"] = features.cpu().numpy(), targets[kept]
        # prepare() may be random for records unlike the made-up one that it was tried on.
        if _random_state() == chance:
            self.file.write(positions[kept], rows)
        return rows, positions[kept]

    def _features(self, inputs: Tensor) -> tuple[Tensor, NDArray[np.bool_]]:
        try:
            return self._backbone(inputs), np.ones(len(inputs), bool)
        except Exception as error:
            raise_if_machine_fault(error)
            # One bad record fails all beside it, and a failed run would tell that it exists.
            if len(inputs) == 1:
                return self._backbone(inputs[:0]), np.zeros(1, bool)
        features, good = zip(*map(self._features, inputs.tensor_split(2)), strict=True)
        return torch.cat(features), np.concatenate(good)


def probe_of(feeder: Feeder, backbone: Backbone) -> NDArray[Any] | None:
    """The features of a made-up record, or None if `prepare` is random or cannot take one."""
    values, chance = feeder.made_up(), _random_state()
    with suppress(Exception):
        # Repeating it also finds a generator of the recipe's own, whose state cannot be seen.
        first = feeder.prepared(values.copy())
        again = (feeder.prepared(values.copy()) for _ in range(_PREPARED_AGAIN))
        if all(torch.equal(first, each) for each in again) and _random_state() == chance:
            probe: NDArray[Any] = backbone(feeder.inputs(values[None])[0])[0].cpu().numpy()
            probe[~np.isfinite(probe)] = 0
            return probe
    return None


def _random_state() -> bytes:
    return python_random_state() + torch.get_rng_state().numpy().tobytes()
