"""The noise and sampling rates with which every block in a run spends one run's allowance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

lazy from opacus.accountants.analysis.rdp import compute_rdp

from edge_agent.privacy.budget import REPORTED_ORDERS

_HALVINGS = 22
_LOWEST_RATE = 1e-9
_NOISE_RANGE = (0.3, 1e6)
# At the low noise that suits a loose tier, a strict one would spend its allowance on next to no
# records. More noise with a larger batch mends that, and costs only time.
_STARVED, _MOST_GROWTH = 0.4, 4


@dataclass(frozen=True)
class Share:
    """Records that may each spend `allowance` at `order`."""

    records: int
    order: int
    allowance: float

    def best_rate(self, noise: float, steps: int) -> float:
        """What the allowance would buy if sampling amplified privacy as it does at high noise."""
        return min(1.0, noise * math.sqrt(2 * self.allowance / (steps * self.order)))


@dataclass(frozen=True)
class Calibration:
    """One sampling rate for each share, and what a run at that rate costs at each order."""

    noise_multiplier: float
    sample_rates: Sequence[float]
    costs: Sequence[Sequence[float]]


def calibrate(shares: Sequence[Share], batch: int, steps: int) -> Calibration:
    """The least noise at which the shares together can fill the expected batch."""

    def rates(noise: float) -> list[float]:
        return [_highest_rate(noise, steps, share.order, share.allowance) for share in shares]

    def fills_batch(noise: float) -> bool:
        pairs = list(zip(shares, rates(noise), strict=True))
        expected = sum(share.records * rate for share, rate in pairs)
        starved = any(rate < _STARVED * share.best_rate(noise, steps) for share, rate in pairs)
        return expected >= batch * (_MOST_GROWTH if starved and len(shares) > 1 else 1)

    if batch >= sum(share.records for share in shares):
        noise = max(math.sqrt(steps * s.order / (2 * s.allowance)) for s in shares) * (1 + 1e-9)
    else:
        noise = _boundary(fills_batch, good=_NOISE_RANGE[1], bad=_NOISE_RANGE[0], halvings=14)
    chosen = rates(noise)
    return Calibration(noise, chosen, [cost(rate, noise, steps) for rate in chosen])


@lru_cache(maxsize=4096)
def cost(sample_rate: float, noise_multiplier: float, steps: int) -> tuple[float, ...]:
    """A run's Rényi divergence at each reported order."""
    return tuple(_divergences(sample_rate, noise_multiplier, steps, REPORTED_ORDERS))


@lru_cache(maxsize=4096)
def _highest_rate(noise: float, steps: int, order: int, allowance: float) -> float:
    def affordable(rate: float) -> bool:
        return _divergences(rate, noise, steps, [order])[0] <= allowance

    if affordable(1.0):
        return 1.0
    if not affordable(_LOWEST_RATE):
        return 0.0
    return _boundary(affordable, good=_LOWEST_RATE, bad=1.0, halvings=_HALVINGS)


def _boundary(holds: Callable[[float], bool], *, good: float, bad: float, halvings: int) -> float:
    """Bisect on a log scale. Unlike a root finder's, the answer is always on the good side."""
    for _ in range(halvings):
        middle = math.sqrt(good * bad)
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def _divergences(rate: float, noise: float, steps: int, orders: Sequence[float]) -> list[float]:
    found = compute_rdp(q=rate, noise_multiplier=noise, steps=steps, orders=list(orders))
    # Rounding can go below zero. In this order, max() leaves a NaN for the ledger to refuse.
    return [max(float(amount), 0.0) for amount in found]
