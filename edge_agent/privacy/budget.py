"""Between (ε, δ) and Rényi divergence.

Runs are chosen one after another, in the light of earlier models. Stopping at a fixed budget is
then valid only at one Rényi order chosen beforehand (Feldman and Zrnic 2021). So a block's own
order decides when it retires, and the other orders serve only to report what it has spent.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

# Blocks store their spending at each of these, so the list is part of the stored format.
REPORTED_ORDERS: tuple[float, ...] = (
    *(tenths / 10 for tenths in range(15, 110)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512),
)
_PLACES = {order: place for place, order in enumerate(REPORTED_ORDERS)}
_WHOLE_ORDERS = [int(order) for order in REPORTED_ORDERS if order == int(order)]


@lru_cache(maxsize=1024)
def renyi_budget(epsilon: float, delta: float, order: float) -> float:
    """The divergence at this order that still gives (ε, δ) (Canonne, Kamath and Steinke 2020)."""
    return epsilon + (math.log(delta) + math.log(order)) / (order - 1) - math.log1p(-1 / order)


@cache
def best_order(epsilon: float, delta: float) -> int:
    """A Gaussian's divergence grows with the order, so this is the one that buys the most runs."""
    return max(_WHOLE_ORDERS, key=lambda order: renyi_budget(epsilon, delta, order) / order)


def at_order(spent: Sequence[float], order: int) -> float:
    return spent[_PLACES[order]]


def epsilon_of(spent: Sequence[float], delta: float) -> float:
    if not any(spent):
        return 0.0
    pairs = zip(spent, REPORTED_ORDERS, strict=True)
    return max(0.0, min(amount - renyi_budget(0.0, delta, order) for amount, order in pairs))
