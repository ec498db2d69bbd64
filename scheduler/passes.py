"""Windows from satellite passes, predicted offline one UTC day at a time."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

from scheduler.errors import ScheduleError
from scheduler.orbits import Satellite, Site
from scheduler.spans import Span, overlapping, union
from scheduler.times import format_time
from scheduler.units import DAY
lazy from scheduler.sightings import sightings

__all__ = ["Passes", "Satellite", "Site", "parse_site"]

# Days either side of the epoch. A geostationary satellite is steered to stay where it is.
FRESH_DAYS, USABLE_DAYS = 14, 30
GEOSTATIONARY_FRESH_DAYS, GEOSTATIONARY_USABLE_DAYS = 180, 365

_SEARCHED_AT_ONCE = 100

_DEGREES = re.compile(r"([nsew]?) ?([+-]?\d+(?:\.\d*)?) ?°? ?([nsew]?)")


def parse_site(text: str) -> Site:
    """Read `33.0,-118.0,30` or `33N,118W`."""
    parts = [part.strip() for part in text.lower().replace("−", "-").split(",")]
    if len(parts) == 2:
        parts.append("0")
    if len(parts) != 3 or not re.fullmatch(r"[+-]?\d+(\.\d*)? ?m?", parts[2]):
        raise ScheduleError(f"{text!r} is not a site; write LAT,LON[,METRES], like 33.0,-118.0,30")
    latitude, longitude = (
        _degrees(parts[0], "latitude", "ns"),
        _degrees(parts[1], "longitude", "ew"),
    )
    return Site(latitude, longitude, float(parts[2].removesuffix("m")))


def _degrees(text: str, what: str, sides: str) -> float:
    match = _DEGREES.fullmatch(text)
    side = match[1] + match[3] if match else ""
    if not match or (side and (side not in tuple(sides) or match[2][0] in "+-")):
        raise ScheduleError(
            f"{text!r} is not a {what}; write decimal degrees, like -33.5 or 33.5{sides[1].upper()}"
        )
    return -float(match[2]) if side == sides[1] else float(match[2])


@dataclass(frozen=True)
class Passes:
    """Open while any of the satellites stands above the mask."""

    satellites: tuple[Satellite, ...]
    site: Site
    mask_degrees: float

    def __post_init__(self) -> None:
        if not self.satellites:
            raise ScheduleError("passes need at least one satellite")
        if not -10 <= self.mask_degrees < 90:
            raise ScheduleError(f"the mask {self.mask_degrees:g} is not between -10 and 90 degrees")

    def spans(self, start: float, end: float) -> list[Span]:
        """Passes are followed no further than the UTC days that the range touches."""
        first, last = max(start, self._usable[0]), min(end, self._usable[1])
        if first >= last:
            return []
        days = range(math.floor(first / DAY), math.ceil(last / DAY))
        return overlapping(union(span for day in days for span in self._on(day)), start, end)

    def describe(self) -> str:
        count = len(self.satellites)
        who = self.satellites[0].name if count == 1 else f"{count} satellites"
        return f"{who} above {self.mask_degrees:g}° at {self.site.describe()}"

    def moved(self, site: Site) -> Passes:
        return replace(self, site=site)

    def warning(self, now: float) -> str | None:
        """What an operator should know about the age of the elements."""
        doubtful = [each for each in self.satellites if abs(now - each.epoch) > _fresh_for(each)]
        if not doubtful:
            return None
        worst = max(doubtful, key=lambda each: abs(now - each.epoch) / _usable_for(each))
        who = worst.name if len(doubtful) == 1 else f"{worst.name} and {len(doubtful) - 1} more"
        days = int(abs(now - worst.epoch) / DAY)
        if now < worst.epoch:
            age, cure = f"are dated {days} days from now", "check the clock"
        else:
            age, cure = f"are {days} days old", "load newer ones with `window satellite`"
        if abs(now - worst.epoch) > _usable_for(worst):
            lost = sum(abs(now - each.epoch) > _usable_for(each) for each in doubtful)
            effect = f"no passes of {worst.name if lost == 1 else f'{lost} of them'} are predicted"
        else:
            effect = f"passes may be off, and stop on {format_time(_usable(worst)[1])[:10]}"
        return f"the orbital elements of {who} {age}, so {effect}; {cure}"

    @cached_property
    def _usable(self) -> Span:
        starts, ends = zip(*map(_usable, self.satellites), strict=True)
        return min(starts), max(ends)

    @cached_property
    def _days(self) -> dict[int, list[Span]]:
        """Those predicted so far."""
        return {}

    def _on(self, day: int) -> list[Span]:
        if day not in self._days:
            self._days[day] = self._predict(day * DAY, (day + 1) * DAY)
        return self._days[day]

    def _predict(self, start: float, end: float) -> list[Span]:
        usable = [each for each in self.satellites if overlapping([_usable(each)], start, end)]
        visible: list[Span] = []
        for place in range(0, len(usable), _SEARCHED_AT_ONCE):
            some = usable[place : place + _SEARCHED_AT_ONCE]
            ranges = [(max(start, first), min(end, last)) for first, last in map(_usable, some)]
            visible = union(visible + sightings(some, ranges, self.site, self.mask_degrees))
            if visible == [(start, end)]:
                break  # A few hundred satellites of a large constellation fill the day.
        return visible


def _fresh_for(satellite: Satellite) -> float:
    return (GEOSTATIONARY_FRESH_DAYS if satellite.geostationary else FRESH_DAYS) * DAY


def _usable_for(satellite: Satellite) -> float:
    return (GEOSTATIONARY_USABLE_DAYS if satellite.geostationary else USABLE_DAYS) * DAY


def _usable(satellite: Satellite) -> Span:
    return satellite.epoch - _usable_for(satellite), satellite.epoch + _usable_for(satellite)
