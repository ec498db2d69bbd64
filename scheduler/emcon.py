"""Which EMCON level is in force.

The rules:
- One standing level holds until it is changed. Timed orders lie over it, and the strictest wins.
- A timed order that is in force has a countdown on the monotonic clock, and ends only when both
  that and its place in the calendar are over. No step and no reboot can end it early.
- If the clock jumps while a timed order exists, the level is silent until the clock is confirmed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from scheduler.clock import EARLIEST_PLAUSIBLE, STEP_TOLERANCE, Instant
from scheduler.spans import Span
from scheduler.units import format_duration
from scheduler.windows import Once, Repeating

_INSTANT = 1e-3

# The kinds of bundle that a level can name.
NAMED_KINDS = ("update", "model", "outcomes", "policy", "report", "schedule", "evidence")
# A level that let uploads go without their shares would spend budget for nothing.
_GOES_WITH = {"offer": "update", "shares": "update", "invitation": "model", "roll": "model"}


class Mode(StrEnum):
    OPEN = "open"
    RESTRICTED = "restricted"
    SILENT = "silent"


@dataclass(frozen=True)
class Level:
    """A mode under a unit's own name. The caps are those of `restricted`; None is no cap."""

    name: str
    mode: Mode
    bytes_per_hour: int | None = None
    seconds_per_hour: float | None = None
    kinds: tuple[str, ...] | None = None

    def hourly_bytes(self, rate_bps: float) -> float:
        """The tighter of the two caps, at this rate."""
        return min(
            self.bytes_per_hour or math.inf, (self.seconds_per_hour or math.inf) * rate_bps / 8
        )

    def allows(self, kind: str) -> bool:
        listed = self.kinds is None or _GOES_WITH.get(kind, kind) in self.kinds
        return self.mode != Mode.SILENT and listed


OPEN = Level("open", Mode.OPEN)
RESTRICTED = Level("restricted", Mode.RESTRICTED, bytes_per_hour=50_000, seconds_per_hour=60.0)
SILENT = Level("silent", Mode.SILENT)


@dataclass(frozen=True)
class Order:
    """`when` is None for an order given as a duration, which is all countdown.

    An order is kept until it has ended by the monotonic clock too, in `lingers` seconds. A boot
    with the calendar far ahead then cannot erase one that has yet to begin.
    """

    id: int
    level: Level
    when: Once | Repeating | None
    countdown: float = 0.0
    lingers: float = 0.0

    def lingering(self, wall: float) -> Order:
        return replace(self, lingers=self.when.end - wall if isinstance(self.when, Once) else 0.0)


@dataclass(frozen=True)
class Jump:
    seconds: float
    seen_at: float
    shuts_gate: bool

    def __str__(self) -> str:
        way = "forward" if self.seconds > 0 else "back"
        return f"jumped {way} {format_duration(abs(self.seconds))}"


@dataclass(frozen=True)
class Orders:
    """Everything that decides the level. Countdowns were last read at `anchor`."""

    standing: Level
    anchor: Instant
    timed: tuple[Order, ...] = ()
    jump: Jump | None = None

    def at(self, now: Instant) -> Orders:
        """The same orders with countdowns run on to `now`, jumps noted and ended orders gone."""
        passed = now.surely_since(self.anchor)
        step = now.step_since(self.anchor)
        jumped = abs(step) > STEP_TOLERANCE
        timed = [
            replace(order, countdown=order.countdown - passed, lingers=order.lingers - passed)
            for order in self.timed
        ]
        doubted = self.jump is not None and self.jump.shuts_gate
        if not doubted:
            # After a jump, only what was over by the old clock is over.
            trusted = now.wall - step if jumped else min(now.wall, now.wall - step)
            timed = [_wound(order, trusted) for order in timed if not _is_over(order, trusted)]
        jump = Jump(step, now.wall, doubted or bool(timed)) if jumped else self.jump
        return Orders(self.standing, now, tuple(timed), jump)

    def confirmed(self) -> Orders:
        """The operator vouches for the clock, so the calendar alone times what it names."""
        timed = (
            replace(order, countdown=0.0).lingering(self.anchor.wall) if order.when else order
            for order in self.timed
        )
        return Orders(self.standing, self.anchor, tuple(timed)).at(self.anchor)

    @property
    def clock_shuts_gate(self) -> bool:
        unset = self.anchor.wall < EARLIEST_PLAUSIBLE and any(order.when for order in self.timed)
        return unset or (self.jump is not None and self.jump.shuts_gate)

    @property
    def in_force(self) -> list[Order]:
        wall = self.anchor.wall
        return [order for order in self.timed if order.countdown > 0 or _left(order, wall) > 0]

    @property
    def restrict(self) -> bool:
        """Whether anything is forbidden, now or later."""
        return bool(self.timed) or self.level.mode != Mode.OPEN

    @property
    def level(self) -> Level:
        if self.clock_shuts_gate:
            return SILENT
        return strictest([self.standing, *(order.level for order in self.in_force)])

    def spans(self, order: Order, end: float) -> list[Span]:
        """When an order will be in force, from the anchor to `end`."""
        wall = self.anchor.wall
        counting = [(wall, wall + order.countdown)] if order.countdown > 0 else []
        return counting + (order.when.spans(wall, end) if order.when else [])

    def silences(self, end: float) -> list[Span]:
        if self.standing.mode == Mode.SILENT or self.clock_shuts_gate:
            return [(self.anchor.wall, math.inf)]
        silent = (order for order in self.timed if order.level.mode == Mode.SILENT)
        return sorted(span for order in silent for span in self.spans(order, end))

    def next_change(self, end: float) -> float:
        """The next time, up to `end`, at which an order starts or ends."""
        edges = (edge for order in self.timed for span in self.spans(order, end) for edge in span)
        return min([end, *(edge for edge in edges if edge > self.anchor.wall)])


def strictest(levels: Iterable[Level]) -> Level:
    """The strictest mode, with the tightest of each cap."""
    ranked = sorted(levels, key=lambda level: list(Mode).index(level.mode))
    top = ranked[-1]
    rivals = [level for level in ranked if level.mode == top.mode]
    if top.mode != Mode.RESTRICTED or len(rivals) == 1:
        return top
    kinds = [set(level.kinds) for level in rivals if level.kinds is not None]
    return replace(
        top,
        bytes_per_hour=min(filter(None, (r.bytes_per_hour for r in rivals)), default=None),
        seconds_per_hour=min(filter(None, (r.seconds_per_hour for r in rivals)), default=None),
        kinds=tuple(sorted(set.intersection(*kinds))) if kinds else None,
    )


def _left(order: Order, wall: float) -> float:
    """Seconds until the calendar ends the order's present span, or 0 outside one."""
    spans = order.when.spans(wall, wall + _INSTANT) if order.when else []
    return max((end - wall for start, end in spans if start <= wall), default=0.0)


def _wound(order: Order, wall: float) -> Order:
    return replace(order, countdown=max(order.countdown, _left(order, wall)))


def _is_over(order: Order, wall: float) -> bool:
    if order.countdown > 0 or order.lingers > _INSTANT or isinstance(order.when, Repeating):
        return False
    return order.when is None or order.when.end <= wall
