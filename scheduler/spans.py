"""Arithmetic on spans of time. A span holds its start and not its end."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

Span = tuple[float, float]


def union(spans: Iterable[Span]) -> list[Span]:
    """Sorted, with spans that touch or overlap joined."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if not joined or start > joined[-1][1]:
            joined.append((start, end))
        elif end > joined[-1][1]:
            joined[-1] = (joined[-1][0], end)
    return joined


def overlapping(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    return [span for span in spans if span[0] < end and span[1] > start]


def without(span: Span, taken: Sequence[Span]) -> list[Span]:
    """What is left of `span` outside `taken`, which is a result of `union`."""
    start, end = span
    left = []
    index = bisect_right(taken, start, key=lambda other: other[1])
    while index < len(taken) and taken[index][0] < end:
        if taken[index][0] > start:
            left.append((start, taken[index][0]))
        start = taken[index][1]
        index += 1
    if start < end:
        left.append((start, end))
    return left
