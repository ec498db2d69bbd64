"""When to train: as late as will still catch the next window, so on the freshest data and model."""

from collections.abc import Iterable
from dataclasses import dataclass

from scheduler.spans import Span

_SLOWDOWN_ALLOWED = 1.5
# The shortest covers starting a worker process on a small board.
_SHORTEST_MARGIN, _LONGEST_MARGIN = 20.0, 300.0


@dataclass(frozen=True)
class RunPlan:
    start: float
    window: Span | None


def plan_run(earliest: float, run_seconds: float | None, usable: Iterable[Span]) -> RunPlan:
    """Aim at the first window that a run starting from `earliest` can end inside or before.

    A first run starts at once, since nobody knows its length. So does a run with no window to
    aim at, whose update a courier may take.
    """
    for opens, closes in usable:
        if run_seconds is None:
            return RunPlan(earliest, (opens, closes))
        if earliest + run_seconds < closes:
            margin = min(_LONGEST_MARGIN, max(_SHORTEST_MARGIN, (closes - opens) / 4))
            lead = _SLOWDOWN_ALLOWED * run_seconds + margin
            return RunPlan(max(earliest, opens - lead), (opens, closes))
    return RunPlan(earliest, None)
