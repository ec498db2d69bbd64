"""What a worker needs of a model. The recipe provides it; a simulation may stand in for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec.uplink import Floats
from store import schema
from store.transaction import Row, Transaction


@dataclass(frozen=True)
class Stock:
    """A file of `size` records, of which those at `vacated` belong to it no longer."""

    path: Path
    form: Mapping[str, Any]
    size: int
    vacated: Sequence[int] = ()

    @classmethod
    def of(cls, folder: Path, block: Row) -> Stock:
        return cls(
            folder / block.file, block.form, block.records + len(block.vacated), block.vacated
        )

    @classmethod
    def all_present(cls, folder: Path, tx: Transaction) -> list[Stock]:
        """Every block whose records are still here, whether or not it has budget."""
        return [
            cls.of(folder, each) for each in tx.all(schema.blocks) if each.file and each.records
        ]

    @classmethod
    def held_out(cls, folder: Path, holdout: Mapping[str, Any]) -> Stock:
        return cls(folder / holdout["file"], holdout["form"], holdout["records"])


@dataclass(frozen=True)
class Scores:
    """One score and one loss for each record. A higher score is better, whatever the measure.

    Where each record has one class, `labels` holds it, and `doubts` the chance that the model
    gives to the likeliest wrong class.
    """

    measure: str
    scores: Floats
    losses: Floats
    finite_weights: bool
    labels: NDArray[np.int64] | None = None
    doubts: Floats | None = None

    @property
    def mean(self) -> float:
        """Of the scores that are finite."""
        finite = self.scores[np.isfinite(self.scores)]
        return float(finite.mean()) if len(finite) else -np.inf

    @property
    def summary(self) -> float:
        """The mean, as people read it: a loss is shown as a loss."""
        return float((self.losses if self.measure == "loss" else self.scores).mean())


class Descent(Protocol):
    def step(self) -> None: ...

    def change(self) -> Floats:
        """How far the run has moved from its base version."""


class Learner(Protocol):
    def examine(self, stocks: Sequence[Stock]) -> object:
        """Raise BadInput for whatever would stop a run, before the run is paid for."""

    def descend(
        self, run: Row, rates: Sequence[tuple[Stock, float]], base: Floats, progress: Floats
    ) -> Descent: ...

    def score(self, values: Floats, stocks: Sequence[Stock], most: int) -> Scores: ...


class Judge(Learner, Protocol):
    """What a hub with a held-out set needs as well."""

    def class_count(self, stock: Stock) -> int: ...

    def targets(self, stock: Stock) -> Floats:
        """A row for each record: its target, or a few of that target's values."""

    def downhill(
        self, values: Floats, stock: Stock, positions: NDArray[np.int64], clip_norm: float
    ) -> Floats:
        """The mean clipped step that these records ask for. It has no noise, so it is only for a
        hub's own held-out records."""
