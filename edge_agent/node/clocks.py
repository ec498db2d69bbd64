"""This machine's clock. A simulation passes in its own."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from scheduler.clock import Instant

Clock = Callable[[], Instant]


def system_clock() -> Instant:
    return Instant(time.time(), time.clock_gettime(time.CLOCK_BOOTTIME), _boot())


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
