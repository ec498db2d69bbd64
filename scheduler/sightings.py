"""Finding when satellites rise and set. Many are searched at once, to share numpy's fixed costs."""

from collections.abc import Callable, Sequence

import numpy as np

from scheduler.orbits import Floats, Indices, Satellite, Site, elevations, propagator
from scheduler.spans import Span

# Degrees above the mask, for pairs of a satellite's index and a time, ordered by satellite.
type Clearance = Callable[[Indices, Floats], Floats]

# Elevation rises and falls once in about an orbit, 88 minutes at least, so at these steps every
# pass shows as a peak among the samples, even if no sample falls inside it. The longer is for low,
# round orbits: others may dip briefly below the mask, or peak twice in quick succession.
_SCAN_STEP, _LONG_SCAN_STEP = 120.0, 600.0
_LOW_MEAN_MOTION, _ROUND_ECCENTRICITY = 10, 0.05
# From the longer step, these find a peak within 0.15 s and an edge within 0.01 s.
_PEAK_HALVINGS, _EDGE_HALVINGS = 12, 16


def sightings(
    satellites: Sequence[Satellite], ranges: Sequence[Span], site: Site, mask: float
) -> list[Span]:
    """Every pass, with each satellite's cut to a range of its own."""
    records = list(map(propagator, satellites))

    def clearance(which: Indices, times: Floats) -> Floats:
        return elevations(records, which, site, times) - mask

    steps = np.array([_scan_step(satellite) for satellite in satellites])
    starts, ends = np.array(ranges).T
    scans: list[Floats] = [
        np.arange(start - step, end + 2 * step, step)
        for start, end, step in zip(starts, ends, steps, strict=True)
    ]
    which, times = np.repeat(np.arange(len(scans)), list(map(len, scans))), np.concatenate(scans)
    heights = clearance(which, times)
    alike = which[:-1] == which[1:]

    before, here, after = heights[:-2], heights[1:-1], heights[2:]
    is_peak = (here > before) & (here >= after) & alike[:-1] & alike[1:]
    low = 1 + np.flatnonzero(is_peak & (here <= 0))
    tops, highest = _climb(clearance, which[low], times[low], heights[low], steps[which[low]])
    # Such a pass rose and set between two samples, and its top takes the nearer one's place.
    grazing = highest > 0
    times[low[grazing]], heights[low[grazing]] = tops[grazing], highest[grazing]

    # A pass that is under way at either end of a scan has its edge there, beyond the range.
    above = heights > 0
    continues = above[:-1] & above[1:] & alike
    first = np.flatnonzero(above & ~np.r_[False, continues])
    last = np.flatnonzero(above & ~np.r_[continues, False])
    inside = np.c_[first, last].ravel()
    outside = np.c_[first - np.r_[False, alike][first], last + np.r_[alike, False][last]].ravel()
    whose = which[inside]
    edges = _crossings(clearance, whose, times[inside], times[outside])
    spans = edges.clip(starts[whose], ends[whose]).reshape(-1, 2).tolist()
    return [(rises, sets) for rises, sets in spans if rises < sets]


def _scan_step(satellite: Satellite) -> float:
    is_low = satellite.mean_motion > _LOW_MEAN_MOTION
    return (
        _LONG_SCAN_STEP if is_low and satellite.eccentricity < _ROUND_ECCENTRICITY else _SCAN_STEP
    )


def _climb(
    clearance: Clearance, which: Indices, times: Floats, heights: Floats, reach: Floats
) -> tuple[Floats, Floats]:
    """The time and height of the peak that lies within `reach` of each time."""
    for _ in range(_PEAK_HALVINGS):
        reach = reach / 2
        sides = np.c_[times - reach, times + reach]
        found = clearance(which.repeat(2), sides.ravel()).reshape(-1, 2)
        best = np.arange(len(times)), np.c_[heights, found].argmax(axis=1)
        times, heights = np.c_[times, sides][best], np.c_[heights, found][best]
    return times, heights


def _crossings(clearance: Clearance, which: Indices, inside: Floats, outside: Floats) -> Floats:
    """Bisect between each time above the mask and its partner below."""
    for _ in range(_EDGE_HALVINGS):
        middle = (inside + outside) / 2
        above = clearance(which, middle) > 0
        inside, outside = np.where(above, middle, inside), np.where(above, outside, middle)
    return ((inside + outside) / 2).round(2)
