"""The half-normal density, cut into parts that are cheap to draw from. Nothing is approximated.

Rectangles of equal area are stacked under the curve, each as wide as fits. A point in a rectangle
needs no test, so nearly every value costs one look-up and one product. The rest of the area is
slivers beside the rectangles, the cap above them and the tail, and is drawn by rejection.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

SLOTS = 2048  # a rectangle's area is one over this; the slots left over stand for the rest
_PEAK = math.sqrt(2 / math.pi)


@cache
def widths() -> Doubles:
    """Of the rectangles, from the ground up. Each one's upper corner lies on the curve."""
    found: list[float] = []
    width, floor = 10.0, 0.0
    while (roof := floor + 1 / (SLOTS * width)) < _PEAK:
        # A narrower rectangle is higher, where the curve is narrower still. Follow that to its end.
        if (narrower := math.sqrt(-2 * math.log(roof / _PEAK))) < width:
            width = narrower
        else:
            found.append(width)
            floor = roof
    return np.array(found)


def beside_the_rectangles(part: Doubles, across: Doubles, up: Doubles) -> Doubles:
    """Values from the rest of the area: about one for every two triples of uniforms in (0, 1]."""
    edges, heights, shares = _covers()
    at = np.searchsorted(shares, part)
    in_tail, below = at == 0, np.maximum(at - 1, 0)
    values = edges[at] + across * (edges[below] - edges[at])
    values[in_tail] = edges[0] - np.log(across[in_tail]) / edges[0]
    levels = heights[below] + up * (heights[at] - heights[below])
    levels[in_tail] = heights[0] * across[in_tail] * up[in_tail]
    return values[levels < _density(values)]


@cache
def _covers() -> tuple[Doubles, Doubles, Doubles]:
    """Corners on the curve, and the running share of the shapes that cover the rest of the area.

    An exponential covers the tail. Then comes a box between each two corners.
    """
    edges = np.append(widths(), 0)
    heights = _density(edges)
    areas = np.cumsum(np.append(heights[0] / edges[0], -np.diff(edges) * np.diff(heights)))
    return edges, heights, areas / areas[-1]


def _density(values: Doubles) -> Doubles:
    return _PEAK * np.exp(-0.5 * values**2)
