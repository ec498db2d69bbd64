"""The simulator's own account of privacy, kept from the steps that it sees, not from the ledger."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from opacus.accountants.analysis.rdp import compute_rdp

from edge_agent.codec.uplink import Floats
from edge_agent.learning import Descent, Learner, Scores, Stock
from edge_agent.privacy.budget import best_order, renyi_budget
from edge_agent.simulator.host import Host
from store import records, schema
from store.transaction import Row


class WatchedLearner:
    """Passes everything on, and raises when a step would take any record past its ceiling."""

    def __init__(self, host: Host, inner: Learner, ceiling: float, delta: float) -> None:
        self._host, self._inner, self._ceiling = host, inner, ceiling
        self._order = best_order(ceiling, delta)
        self._budget = renyi_budget(ceiling, delta, self._order)
        self._spent: dict[Path, float] = {}
        self._file_of: dict[int, Path] = {}
        self._paid: set[tuple[int, Path]] = set()
        self._steps_in: dict[int, int] = {}

    def examine(self, stocks: Sequence[Stock]) -> object:
        return self._inner.examine(stocks)

    def score(self, values: Floats, stocks: Sequence[Stock], most: int) -> Scores:
        return self._inner.score(values, stocks, most)

    def descend(
        self, run: Row, rates: Sequence[tuple[Stock, float]], base: Floats, progress: Floats
    ) -> Descent:
        with self._host.home.read() as tx:
            if not tx.all(schema.charges, run_id=run.id):
                raise self._broken(f"began run {run.id} before paying for it")
        for stock, rate in rates:
            self._spend(run, stock, rate)
        steps = self._steps_in[zlib.crc32(progress.data)] if progress.any() else 0
        self._steps_in = {zlib.crc32(progress.data): steps}
        return _CountedDescent(self, self._inner.descend(run, rates, base, progress), run, steps)

    def note_change(self, run: Row, change: Floats, steps: int) -> None:
        if steps > run.steps:
            raise self._broken(f"put {steps} steps into run {run.id}, and paid for {run.steps}")
        self._steps_in[zlib.crc32(change.data)] = steps

    def _spend(self, run: Row, stock: Stock, rate: float) -> None:
        if stock.path not in self._spent:
            # Records that come back in a new file bring with them what they had spent.
            held = list(map(hash, records.read_records(stock.path, range(stock.size))))
            earlier = {self._file_of[each] for each in held if each in self._file_of}
            self._spent[stock.path] = max((self._spent[path] for path in earlier), default=0.0)
            self._paid |= {(run.id, stock.path) for path in earlier if (run.id, path) in self._paid}
            self._file_of |= dict.fromkeys(held, stock.path)
            if any(path.exists() for path in earlier):
                raise self._broken("trains on the same records in two blocks")
        if (run.id, stock.path) not in self._paid:
            self._paid.add((run.id, stock.path))
            self._spent[stock.path] += _divergence(
                rate, run.noise_multiplier, run.steps, self._order
            )
        if self._spent[stock.path] > self._budget * (1 + 1e-6):
            raise self._broken(f"took records past ε = {self._ceiling:g} in run {run.id}")

    def _broken(self, how: str) -> Exception:
        return self._host.world.broken("privacy", f"{self._host.name} {how}")


class _CountedDescent:
    def __init__(self, watcher: WatchedLearner, inner: Descent, run: Row, steps: int) -> None:
        self._watcher, self._inner, self._run, self._steps = watcher, inner, run, steps

    def step(self) -> None:
        self._inner.step()
        self._steps += 1

    def change(self) -> Floats:
        change = self._inner.change()
        self._watcher.note_change(self._run, change, self._steps)
        return change


@lru_cache(maxsize=4096)
def _divergence(rate: float, noise: float, steps: int, order: int) -> float:
    return float(compute_rdp(q=rate, noise_multiplier=noise, steps=steps, orders=[order])[0])
