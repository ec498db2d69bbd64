"""Charts as inline SVG. Shapes stretch with the page, and labels keep their size."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TypeGuard
from xml.etree.ElementTree import Element

from edge_agent.views.report.history import Period
from edge_agent.views.report.markup import Content, tag
from scheduler.times import to_datetime
from scheduler.units import DAY, HOUR, MINUTE

Ticks = Sequence[tuple[float, str]]  # shares of an axis, with their labels

_SIZE = 1000  # of a drawing's own square
_MOST_DOTS = 60
_MOST_POINTS = 500
_TIME_STEPS = (5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 4 * DAY)


def finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def line(label: str, points: Sequence[tuple[int, float]], marked: set[int]) -> Element:
    """Scores by version. Where there are too many to draw, each stretch keeps its two extremes."""
    first, last = points[0][0], max(points[-1][0], points[0][0] + 1)
    values = [value for _, value in points]
    levels = _round_steps(min(values), max(values))
    low, high = levels[0], levels[-1]

    def place(point: tuple[int, float]) -> tuple[float, float]:
        return (point[0] - first) / (last - first), (point[1] - low) / (high - low)

    drawn = points if len(points) <= 2 * _MOST_POINTS else _extremes(points)
    dots = points if len(points) <= _MOST_DOTS else points[-1:]
    shapes = [
        _path(_joined(map(place, drawn)), "line"),
        _path(_dots(map(place, dots)), "dots"),
        _path(_dots(place(point) for point in points if point[0] in marked), "dots bad"),
    ]
    numbers = [n for n in _round_steps(first, last, 8, whole=True) if first <= n <= points[-1][0]]
    across = [((n - first) / (last - first), f"{n:,.0f}") for n in numbers]
    up = [((level - low) / (high - low), f"{level:.6g}") for level in levels]
    return _chart(label, shapes, across, up, "tall")


def columns(
    label: str,
    values: Sequence[float],
    across: Ticks,
    spell: Callable[[float], str],
    kind: str = "",
) -> Element:
    levels = _round_steps(0, max(*values, 1), 2, whole=True)
    width = _SIZE / len(values)
    bars = "".join(
        f"M{(place + 0.1) * width:.1f} {_SIZE}V{_y(max(0.015, value / levels[-1]))}"
        f"h{0.8 * width:.1f}V{_SIZE}z"
        for place, value in enumerate(values)
        if value
    )
    up = [(level / levels[-1], spell(level)) for level in levels]
    return _chart(label, [_path(bars, f"fill {kind}")], across, up, "short")


def sparkline(values: Sequence[float | None], low: float, high: float) -> Element | None:
    """With a rule at zero, if that is in range."""
    span, gaps = (high - low) or 1.0, len(values) - 1
    points = [
        (place / gaps if gaps else 1.0, (value - low) / span)
        for place, value in enumerate(values)
        if finite(value)
    ]
    if not points:
        return None
    zero = _path(f"M0 {_y(-low / span)}H{_SIZE}", "rule") if low <= 0 <= high else None
    shapes = zero, _path(_joined(points), "line"), _path(_dots(points[-1:]), "dots")
    return _stretched(shapes, class_="spark", aria_hidden="true")


def meter(share: float, kind: str = "") -> Element:
    filled = f"M0 0H{min(1.0, max(0.0, share)) * _SIZE:.0f}V{_SIZE}H0z"
    return _stretched(_path(filled, f"fill {kind}"), class_="meter", aria_hidden="true")


def strip(places: Iterable[int], period: Period, ticks: Ticks) -> Element:
    """A mark at each of those steps of the period."""
    rules = "".join(f"M{share * period.steps:.1f} 0V{_SIZE}" for share, _ in ticks)
    marks = "".join(f"M{place} 200h1v600h-1z" for place in sorted(places))
    shapes = _path(rules, "rule"), _path(marks, "fill")
    return _stretched(shapes, period.steps, class_="strip", aria_hidden="true")


def axis(ticks: Ticks) -> Element:
    return tag("svg", _labels_across(ticks, 0), class_="axis")


def time_ticks(period: Period, most: int) -> Ticks:
    length = period.end - period.start
    step = next(step for step in _TIME_STEPS if length / step <= most)
    moments = range(int(math.ceil(period.start / step) * step), int(period.end), int(step))
    return [
        ((at - period.start) / length, f"{to_datetime(at):{'%H:%M' if at % DAY else '%m-%d'}}")
        for at in moments
    ]


def _chart(label: str, shapes: Content, across: Ticks, up: Ticks, kind: str) -> Element:
    rules = _path("".join(f"M0 {_y(share)}H{_SIZE}" for share, _ in up), "rule")
    levels = (
        tag("text", text, x=-8, y=f"{1 - share:.2%}", dy=4, text_anchor="end") for share, text in up
    )
    parts = _stretched((rules, shapes)), levels, _labels_across(across, 18)
    plot = tag("svg", parts, role="img", aria_label=label)
    return tag("figure", tag("figcaption", label), plot, class_=kind)


def _labels_across(ticks: Ticks, below: int) -> Content:
    return [
        tag("text", text, x=f"{share:.2%}", y="100%", dy=below, text_anchor="middle")
        for share, text in ticks
    ]


def _stretched(shapes: Content, width: int = _SIZE, **attributes: object) -> Element:
    box = f"0 0 {width} {_SIZE}"
    return tag("svg", shapes, viewBox=box, preserveAspectRatio="none", **attributes)


def _path(steps: str, kind: str) -> Element | None:
    return tag("path", d=steps, class_=kind) if steps else None


def _y(share: float) -> int:
    return round((1 - share) * _SIZE)


def _joined(points: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x * _SIZE:.0f} {_y(y)}" for x, y in points)


def _dots(points: Iterable[tuple[float, float]]) -> str:
    """Strokes of no length, whose round ends stay round however the drawing is stretched."""
    return "".join(f"{_joined([point])}h0" for point in points)


def _extremes(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    kept = {points[0], points[-1]}
    for _, stretch in groupby(
        enumerate(points), lambda each: each[0] * _MOST_POINTS // len(points)
    ):
        ranked = sorted((point for _, point in stretch), key=lambda point: point[1])
        kept.update((ranked[0], ranked[-1]))
    return sorted(kept)


def _round_steps(low: float, high: float, most: int = 5, *, whole: bool = False) -> list[float]:
    """At least two round numbers, from at or below `low` to at or above `high`."""
    span = max(high - low, abs(high) * 1e-3) or 1.0
    power = 10.0 ** math.floor(math.log10(span / most))
    step = next(power * each for each in (1, 2, 5, 10) if span / (power * each) <= most + 1e-9)
    step = max(step, 1.0) if whole else step
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]
