"""From positions in a block to batches, in memory that does not grow with the block."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edge_agent.learning import Stock
from edge_agent.training.feeding import Batch, Feeder

Positions = NDArray[np.int64]

_VALUES_READ_AT_ONCE = 1 << 24
_MAPPED_BYTES = 64 << 20


class Source:
    def __init__(self, stock: Stock, feeder: Feeder) -> None:
        self.stock = stock
        self.feeder = feeder
        self.mapped: torch.Tensor | None = None
        self._vacated = np.array(stock.vacated, np.int64)

    def batches(self, positions: Positions) -> Iterator[Batch]:
        # The operator may remove the block at any moment.
        with suppress(FileNotFoundError):
            for some in self._portions(positions, math.prod(self.feeder.shape or ())):
                yield self.feeder.batch(*self._read(some))

    def fill(self, count: int) -> None:
        """Work ahead on `count` more records, where that would save later runs time."""

    def _portions(self, positions: Positions, values_each: int) -> Iterator[Positions]:
        if len(self._vacated):
            positions = np.setdiff1d(positions, self._vacated, assume_unique=True)
        at_once = max(1, _VALUES_READ_AT_ONCE // values_each)
        return (positions[start : start + at_once] for start in range(0, len(positions), at_once))

    def _read(self, positions: Positions) -> tuple[Any, NDArray[Any]]:
        if self.mapped is not None and self.stock.path.exists():
            return self.feeder.form.pick(self.mapped, positions)
        self.mapped = None
        return self.feeder.form.read(self.stock.path, positions.tolist())


def map_small(sources: Iterable[Source]) -> None:
    """Save a system call for each record, in as many blocks as fit a fixed allowance of memory."""
    room = _MAPPED_BYTES
    for source in sources:
        stock, form = source.stock, source.feeder.form
        with suppress(FileNotFoundError):
            if form.encoding == "array" and (size := stock.path.stat().st_size) <= room:
                source.mapped = form.mapped(stock.path, stock.size)
                # Each map also holds a file descriptor, of which there are only so many.
                room -= max(size, _MAPPED_BYTES // 256)


def joined(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Many small blocks' batches as few large ones, since each pass has a fixed cost."""
    groups: dict[object, list[Batch]] = defaultdict(list)
    held = 0
    for inputs, targets in batches:
        groups[inputs.shape[1:], inputs.dtype, targets.shape[1:], targets.dtype].append(
            (inputs, targets)
        )
        held += inputs.numel()
        if held >= _VALUES_READ_AT_ONCE // 2:
            yield from map(_concatenated, groups.values())
            groups, held = defaultdict(list), 0
    yield from map(_concatenated, groups.values())


def _concatenated(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return torch.cat([inputs for inputs, _ in batches]), torch.cat([each for _, each in batches])
