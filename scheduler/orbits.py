"""Where a satellite stands in a site's sky. numpy and sgp4 are loaded only to answer that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray
lazy from sgp4.api import WGS72, Satrec

from scheduler.errors import ScheduleError
from scheduler.units import DAY

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

# WGS 84, the shape of the Earth that GPS positions refer to.
EQUATORIAL_RADIUS_KM = 6378.137
FLATTENING = 1 / 298.257223563

JULIAN_DATE_1970 = 2440587.5
SGP4_EPOCH = -7306 * DAY  # 31 December 1949
J2000 = 946728000.0


@dataclass(frozen=True)
class Site:
    """Degrees north, degrees east and height."""

    latitude: float
    longitude: float
    metres: float = 0.0

    def __post_init__(self) -> None:
        if not -90 <= self.latitude <= 90:
            raise ScheduleError(
                f"the latitude {self.latitude:g} is not between -90 and 90; latitude comes first"
            )
        if not -180 <= self.longitude <= 360:
            raise ScheduleError(f"the longitude {self.longitude:g} is not between -180 and 360")
        if not -1000 <= self.metres <= 100_000:
            raise ScheduleError(f"the height {self.metres:g} is not between -1000 and 100000 m")

    def describe(self) -> str:
        return f"{self.latitude:g},{self.longitude:g}"


@dataclass(frozen=True)
class Satellite:
    """SGP4 mean elements, in the units of an OMM: degrees, and revolutions a day."""

    name: str
    number: int
    epoch: float
    mean_motion: float
    eccentricity: float
    inclination: float
    ascending_node: float
    argument_of_perigee: float
    mean_anomaly: float
    bstar: float

    def __post_init__(self) -> None:
        angles = self.ascending_node, self.argument_of_perigee, self.mean_anomaly
        for what, sound in {
            "mean motion": 0 < self.mean_motion < 20,
            "eccentricity": 0 <= self.eccentricity < 1,
            "inclination": 0 <= self.inclination <= 180,
            "angle": all(abs(angle) <= 360 for angle in angles),
            "drag term": math.isfinite(self.bstar),
        }.items():
            if not sound:
                raise ScheduleError(f"{self.name} has an impossible {what}")

    @property
    def geostationary(self) -> bool:
        return abs(self.mean_motion - 1.0027) < 0.02 and self.eccentricity < 0.02


def propagator(satellite: Satellite) -> Any:
    """sgp4's record of the satellite."""
    record = Satrec()
    # SGP4 uses neither the catalogue number, which sgp4 refuses above 339999,
    # nor the derivatives of the mean motion.
    record.sgp4init(
        WGS72,
        "i",
        0,
        (satellite.epoch - SGP4_EPOCH) / DAY,
        satellite.bstar,
        0.0,
        0.0,
        satellite.eccentricity,
        math.radians(satellite.argument_of_perigee),
        math.radians(satellite.inclination),
        math.radians(satellite.mean_anomaly),
        satellite.mean_motion * math.tau / 1440,
        math.radians(satellite.ascending_node),
    )
    return record


def elevations(records: Sequence[Any], which: Indices, site: Site, times: Floats) -> Floats:
    """Degrees above the horizon, without refraction; -90 once a satellite has decayed.

    `which` picks a record for each time, and is in ascending order.
    """
    days, seconds = np.divmod(times, DAY)
    dates, fractions = JULIAN_DATE_1970 + days, seconds / DAY
    errors, position = np.empty(len(times), np.uint8), np.empty((len(times), 3))
    bounds = np.searchsorted(which, np.arange(len(records) + 1)).tolist()
    for record, (start, end) in zip(records, pairwise(bounds), strict=True):
        its = slice(start, end)
        errors[its], position[its], _ = record.sgp4_array(dates[its], fractions[its])

    # SGP4's frame does not turn with the Earth, so turn the site by the mean sidereal angle.
    sidereal = 280.46061837 + 360.98564736629 * (times - J2000) / DAY
    angle = np.radians(sidereal + site.longitude)
    cos_angle, sin_angle = np.cos(angle), np.sin(angle)
    latitude = math.radians(site.latitude)
    cos_lat, sin_lat = math.cos(latitude), math.sin(latitude)
    squashed = (1 - FLATTENING) ** 2
    normal = EQUATORIAL_RADIUS_KM / math.sqrt(cos_lat**2 + squashed * sin_lat**2)
    from_axis = (normal + site.metres / 1000) * cos_lat

    x = position[:, 0] - from_axis * cos_angle
    y = position[:, 1] - from_axis * sin_angle
    z = position[:, 2] - (normal * squashed + site.metres / 1000) * sin_lat
    up = (x * cos_angle + y * sin_angle) * cos_lat + z * sin_lat
    degrees = np.degrees(np.arcsin(np.clip(up / np.sqrt(x * x + y * y + z * z), -1, 1)))
    found: Floats = np.where((errors == 0) & np.isfinite(degrees), degrees, -90.0)
    return found
