"""Counts of what went on the air. They are kept on disk, so a restart does not refill a cap."""

import json
import math
from contextlib import suppress
from pathlib import Path

from scheduler.clock import Instant
from scheduler.emcon import Level
from scheduler.units import DAY, HOUR
from scheduler.windows import Window
from store.files import write_atomically


class HourMeter:
    """Bytes and transmit time in the last hour of restriction, in one-minute buckets."""

    def __init__(self, folder: Path, now: Instant, *, durable: bool = True) -> None:
        self._path = folder / "hour.json"
        self._durable = durable
        self._buckets: list[tuple[float, float, float]] = []  # uptime of last send, bytes, seconds
        try:
            boot, buckets = json.loads(self._path.read_bytes())
            # How long ago another boot's sends were is unknown, so they count as this boot's first.
            self._buckets = [(at if boot == now.boot else 0.0, b, s) for at, b, s in buckets]
        except FileNotFoundError:
            pass
        except ValueError, TypeError:
            self._buckets = [(now.uptime, math.inf, math.inf)]

    def used(self, now: Instant) -> tuple[float, float]:
        self._buckets = [bucket for bucket in self._buckets if bucket[0] > now.uptime - HOUR]
        return sum(b for _, b, _ in self._buckets), sum(s for _, _, s in self._buckets)

    def has_room(self, level: Level, now: Instant, size: int, seconds: float) -> bool:
        used_bytes, used_seconds = self.used(now)
        caps = (
            (level.bytes_per_hour, used_bytes + size),
            (level.seconds_per_hour, used_seconds + seconds),
        )
        return all(cap is None or total <= cap for cap, total in caps)

    def frees_at(self, now: Instant) -> float:
        return (self._buckets[0][0] if self._buckets else now.uptime) + HOUR

    def add(self, now: Instant, size: float, seconds: float) -> None:
        if self._buckets and self._buckets[-1][0] // 60 == now.uptime // 60:
            _, earlier_size, earlier_seconds = self._buckets.pop()
            size, seconds = size + earlier_size, seconds + earlier_seconds
        self._buckets.append((now.uptime, size, seconds))
        saved = json.dumps([now.boot, self._buckets]).encode()
        write_atomically(self._path, saved, durable=self._durable)


class AllowanceMeter:
    """Bytes in both directions, in windows that have an allowance."""

    _WINDOWS_KEPT = 8

    def __init__(self, folder: Path) -> None:
        self._path = folder / "allowance.json"
        self._used: dict[str, int] = {}
        # Only a power cut in mid-window can empty the file.
        with suppress(FileNotFoundError, ValueError):
            self._used = json.loads(self._path.read_bytes())

    def left(self, window: Window, wall: float) -> int | None:
        allowance = window.radio.byte_allowance
        return None if allowance is None else allowance - self._used.get(_key(window, wall), 0)

    def add(self, window: Window, wall: float, size: int) -> None:
        if window.radio.byte_allowance is not None:
            key = _key(window, wall)
            self._used[key] = self._used.pop(key, 0) + size
            self._used = dict(list(self._used.items())[-self._WINDOWS_KEPT :])
            write_atomically(self._path, json.dumps(self._used).encode(), durable=False)


def _key(window: Window, wall: float) -> str:
    """A window that is always open has its allowance anew each UTC day."""
    opened = window.opened if math.isfinite(window.opened) else wall // DAY * DAY
    return f"{window.source}@{opened:.0f}"
