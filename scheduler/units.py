"""Durations, rates and sizes, as people type them and as they are shown."""

import re

from scheduler.errors import ScheduleError

MINUTE = 60.0
HOUR = 3600.0
DAY = 86400.0
MAX_DURATION = 100 * 366 * DAY
MAX_AMOUNT = 1e18  # bytes or bit/s: still a 64-bit integer
# Below this, a rate with no unit is more likely to be in kbit/s or Mbit/s than in bit/s.
MIN_BARE_RATE = 300

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1.0: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w wk week weeks",
    }.items()
    for name in names.split()
}
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_PREFIXES |= {"kilo": 10**3, "mega": 10**6, "giga": 10**9}

_NUMBER = r"\d+(?:[.,]\d+)*(?:e[+-]?\d+)?|\.\d+"
_AMOUNT = re.compile(rf"({_NUMBER}) ?(kilo|mega|giga|[kmgt]i?|)(.*)", re.IGNORECASE)
_DURATION_PART = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? and |,? |)")
_ISO_DURATION = re.compile(r"p((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?")
_PER_SECOND = re.compile(r"(ps|/s|/sec|/second| per second)$", re.IGNORECASE)


def parse_duration(text: str) -> float:
    """Seconds in `6h`, `1h30m`, `90 min`, `700ms`, `01:30:00` or `PT1H30M`."""
    words = " ".join(text.lower().split())
    if words == "0":
        return 0.0
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", words):
        words = "{}h{}m{}s".format(*clock.groups())
    elif standard := _ISO_DURATION.fullmatch(words):
        words = "".join(standard.groups(""))
    elif re.fullmatch(r"\d+:\d\d", words):
        raise ScheduleError(f"{text!r} could be hours or minutes; write it like 1h30m or 1m30s")
    elif re.fullmatch(_NUMBER, words):
        raise ScheduleError(f"the duration {text!r} needs a unit, such as {words}s or {words}h")

    seconds, position = 0.0, 0
    while (part := _DURATION_PART.match(words, position)) and part[2] in _SECONDS:
        seconds += _number(part[1], text) * _SECONDS[part[2]]
        position = part.end()
    if not words or position < len(words):
        raise ScheduleError(f"{text!r} is not a duration; write it like 700ms, 90s, 1h30m or 2d")
    if seconds > MAX_DURATION:
        raise ScheduleError(f"the duration {text!r} is longer than 100 years")
    return seconds


def parse_rate(text: str) -> float:
    """Bit/s in `9.6kbit`, `2 Mbps` or `1.2 kB/s`. A small b is a bit and a capital B a byte."""
    amount, prefix, unit = _amount(text, "rate", "2400bit, 9.6kbit or 2Mbit")
    if amount == 0:
        raise ScheduleError(f"the rate {text!r} must be above zero")
    if unit == "BPS":
        raise ScheduleError(f"{text!r} could be bits or bytes; write {prefix}bit or {prefix}B/s")
    if not prefix and not unit and amount < MIN_BARE_RATE:
        raise ScheduleError(f"the rate {text!r} needs a unit: bit, kbit or Mbit")
    unit = _PER_SECOND.sub("", unit)
    if unit in ("", "b") or unit.lower() in ("bit", "bits"):
        return round(amount, 6)
    if unit == "B" or unit.lower() in ("byte", "bytes"):
        return round(amount * 8, 6)
    raise ScheduleError(f"{text!r} is not a rate; write it like 2400bit, 9.6kbit or 2Mbit")


def parse_size(text: str) -> int:
    """Bytes in `1200`, `50kB` (50,000) or `1GiB` (2**30)."""
    amount, prefix, unit = _amount(text, "size", "1200, 50kB or 1GiB")
    if unit == "b" and prefix != prefix.lower():
        raise ScheduleError(f"{text!r} could be bits or bytes; give it in bytes, as {prefix}B")
    if unit.lower() not in ("", "b", "byte", "bytes"):
        raise ScheduleError(f"{text!r} is not a size in bytes; write it like 1200, 50kB or 1GiB")
    if not prefix and not amount.is_integer():
        raise ScheduleError(f"{text!r} is not a whole number of bytes")
    return round(amount)


def format_duration(seconds: float) -> str:
    """The two largest units, such as `1h30m`. `parse_duration` reads it back."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if seconds == float("inf"):
        return "for ever"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    if round(seconds) < HOUR:
        large, small = divmod(round(seconds), 60)
        names = "ms"
    elif round(seconds / MINUTE) < 24 * 60:
        large, small = divmod(round(seconds / MINUTE), 60)
        names = "hm"
    else:
        large, small = divmod(round(seconds / HOUR), 24)
        names = "dh"
    return "".join(f"{n}{name}" for n, name in zip((large, small), names, strict=True) if n)


def format_rate(rate_bps: float) -> str:
    return _scaled(rate_bps, "bit/s")


def format_size(size: float) -> str:
    return _scaled(size, "B")


def _scaled(amount: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T"]
    while abs(amount) >= 999.5 and len(prefixes) > 1:
        amount /= 1000
        prefixes.pop(0)
    return f"{float(f'{amount:.3g}'):g} {prefixes[0]}{unit}"


def _amount(text: str, kind: str, examples: str) -> tuple[float, str, str]:
    """The number multiplied by its prefix, the prefix, and the unit that follows."""
    match = _AMOUNT.fullmatch(" ".join(text.split()))
    if not match or match[2].lower() not in _PREFIXES:
        raise ScheduleError(f"{text!r} is not a {kind}; write it like {examples}")
    amount = _number(match[1], text) * _PREFIXES[match[2].lower()]
    if amount > MAX_AMOUNT:
        raise ScheduleError(f"the {kind} {text!r} is too large")
    return amount, match[2], match[3]


def _number(digits: str, text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise ScheduleError(
            f"the comma in {text!r} could mark thousands or decimals; "
            f"write {digits.replace(',', '')} or {digits.replace(',', '.').rstrip('0').rstrip('.')}"
        )
    grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits)
    try:
        return float(digits.replace(",", "" if grouped else "."))
    except ValueError:
        raise ScheduleError(f"{digits!r} in {text!r} is not a number") from None
