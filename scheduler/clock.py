"""Readings of two clocks at once, so that a step in the calendar clock can be seen."""

from typing import NamedTuple

STEP_TOLERANCE = 60.0
# 2025-01-01. A clock that reads earlier has lost its battery or was never set.
EARLIEST_PLAUSIBLE = 1_735_689_600.0


class Instant(NamedTuple):
    """`uptime` runs through suspend and never steps, but means something only within a `boot`."""

    wall: float
    uptime: float
    boot: str

    def surely_since(self, earlier: Instant) -> float:
        """Seconds that have passed whatever the calendar clock says. Time switched off is lost."""
        return self.uptime - earlier.uptime if self.boot == earlier.boot else self.uptime

    def since(self, earlier: Instant) -> float:
        """The best guess at the seconds passed, which trusts the calendar across a reboot."""
        sure = self.surely_since(earlier)
        return sure if self.boot == earlier.boot else max(sure, self.wall - earlier.wall)

    def step_since(self, earlier: Instant) -> float:
        """How far the calendar clock has been moved. Across a reboot only a step back shows."""
        return self.wall - earlier.wall - self.since(earlier)
