"""Moments, as people type them and as they are shown. A time with no zone is in UTC."""

import re
from datetime import UTC, date, datetime, timedelta

from scheduler.errors import ScheduleError
from scheduler.units import DAY, HOUR, MINUTE, parse_duration

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EARLIEST = -2208988800.0  # 1900
LATEST = 32503680000.0  # 3000

# English whatever the locale, so not the calendar module's names.
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:letters]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for letters in (3, 4, len(name))
}
_ZONE_LETTERS = {letter: hours for hours, letter in enumerate("yxwvutsrqponzabcdefghiklm", -12)}
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}

_GROUP = re.compile(r"(\d\d) ?(\d\d)(\d\d)(\d\d)? ?([a-z]) ?([a-z]{3}) ?(\d\d|\d{4})")
_RELATIVE = re.compile(r"(?:now ?)?([+-]) ?(.+)|in (.+)|(.+) ago")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DATE_AND_CLOCK = re.compile(r"(.+?)(?:t|,? |, ?| at )(\d\d?:\d\d.*|\d{4} ?z)")
_CLOCK = re.compile(
    r"(\d\d?)(?::?(\d\d))(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?"
    r"(?:z|utcg?|gmt)? ?(?:([+-])(\d\d?)(?::?([0-5]\d))?)?"
)
_YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")


def parse_time(text: str, now: float, *, day_first: bool | None = None) -> float:
    """Read ISO 8601, a date-time group, a written date, Unix seconds or a time relative to `now`.

    A date such as 01/02/2027 is refused unless `day_first` says which way round it is.
    """
    words = " ".join(text.lower().replace("−", "-").split())
    try:
        moment = _parse(words, now, day_first)
    except ScheduleError as error:
        raise ScheduleError(f"{text.strip()!r} is not a time: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ScheduleError(f"{text.strip()!r} is not a real date and time: {error}") from None
    if not EARLIEST <= moment < LATEST:
        raise ScheduleError(f"{text.strip()!r} is not between the years 1900 and 3000")
    return moment


def shows_day_first(text: str) -> bool | None:
    """What a date proves about its writer: 25/01/2027 puts the day first, 01/25/2027 does not."""
    match = _YEAR_LAST.match(text.strip())
    if not match or max(int(match[1]), int(match[3])) <= 12:
        return None
    return int(match[1]) > 12


def parse_daily(text: str) -> tuple[float, float]:
    """Seconds from midnight UTC, and length, of a range such as `23:50-00:10`."""
    words = " ".join(text.lower().split())
    match = re.fullmatch(r"(.+?) ?(?:[-–—]|to|\.\.) ?(.+?)", words)
    clocks = [_CLOCK.fullmatch(part) for part in match.groups()] if match else []
    if not clocks or not clocks[0] or not clocks[1]:
        raise ScheduleError(f"{text!r} is not a daily range; write it like 02:00-02:20 (UTC)")
    if clocks[0][5] or clocks[1][5]:
        raise ScheduleError(f"give the daily range {text!r} in UTC, with no offset")
    start, end = _seconds_of_day(clocks[0]), _seconds_of_day(clocks[1])
    length = DAY if end - start == DAY else (end - start) % DAY
    if length == 0:
        raise ScheduleError(f"{text!r} ends when it starts; the whole day is 00:00-24:00")
    return start % DAY, length


def to_datetime(moment: float) -> datetime:
    return EPOCH + timedelta(seconds=moment)


def iso(moment: float) -> str:
    """ISO 8601 with a Z, and milliseconds where there are any."""
    stamp = to_datetime(round(moment, 3))
    precision = "milliseconds" if stamp.microsecond else "seconds"
    return stamp.isoformat(timespec=precision).replace("+00:00", "Z")


def format_time(moment: float) -> str:
    """Such as `2027-01-02 02:00Z`, with seconds where there are any."""
    return f"{to_datetime(round(moment)):%Y-%m-%d} {format_clock(moment)}Z"


def format_clock(moment: float) -> str:
    return f"{to_datetime(round(moment)):%H:%M:%S}".removesuffix(":00")


def _parse(words: str, now: float, day_first: bool | None) -> float:
    if words == "now":
        return now
    if relative := _RELATIVE.fullmatch(words):
        sign, signed, ahead, ago = relative.groups()
        seconds = parse_duration(signed or ahead or ago)
        return now - seconds if sign == "-" or ago else now + seconds
    if group := _GROUP.fullmatch(words):
        return _date_time_group(group)
    # Only the years 2001 to 2033: any later and 2027010202 would be taken for seconds.
    if re.fullmatch(r"1\d{9}(\.\d+)?", words):
        return float(words)
    if re.fullmatch(r"\d{8}t\d{4}.*|\d{4}-\d\d-\d\dt\d\dz?", words):
        stamp = datetime.fromisoformat(words.upper())
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)? ?z?", words):
        raise ScheduleError(f"it needs a date, as in 'today {words}' or '2027-01-02 {words}'")

    words = _WEEKDAY.sub("", words)
    both = _DATE_AND_CLOCK.fullmatch(words)
    midnight = _midnight(_date(both[1] if both else words, now, day_first))
    if not both:
        return midnight
    clock = _CLOCK.fullmatch(both[2])
    if not clock:
        raise ScheduleError("write the time of day like 02:00Z, or with an offset like 03:00+01:00")
    return midnight + _seconds_of_day(clock)


def _date_time_group(group: re.Match[str]) -> float:
    day, hour, minute, second, zone, month, year = group.groups("0")
    if zone == "j":
        raise ScheduleError("zone J is the writer's local time, which is unknown here; use Z")
    midnight = _midnight(date(_year(year), _month(month), int(day)))
    return midnight + _clock(int(hour), int(minute), int(second)) - _ZONE_LETTERS[zone] * HOUR


def _date(words: str, now: float, day_first: bool | None) -> date:
    if words in _DAYS_FROM_TODAY:
        return to_datetime(now + _DAYS_FROM_TODAY[words] * DAY).date()
    if match := re.fullmatch(r"(\d{4})([/.-])(\d\d?)\2(\d\d?)z?", words):
        return date(int(match[1]), int(match[3]), int(match[4]))
    if re.fullmatch(r"\d{8}|\d{4}-w\d\d-\d", words):
        return date.fromisoformat(words.upper())
    if match := re.fullmatch(r"(\d{4})[-/](\d{3})", words):
        day = date(int(match[1]), 1, 1) + timedelta(days=int(match[2]) - 1)
        if day.year != int(match[1]):
            raise ScheduleError(f"{match[1]} has no day {match[2]}")
        return day
    if match := re.fullmatch(r"(\d\d?)(?:st|nd|rd|th)?[ -]?([a-z]+)[ .,-]*(\d{4}|\d\d)", words):
        return date(_year(match[3]), _month(match[2]), int(match[1]))
    if match := re.fullmatch(r"([a-z]+)\.? (\d\d?)(?:st|nd|rd|th)?,? (\d{4})", words):
        return date(int(match[3]), _month(match[1]), int(match[2]))
    if match := _YEAR_LAST.fullmatch(words):
        first, second = int(match[1]), int(match[3])
        if day_first is None:
            # Nobody who writes dates with dots puts the month first.
            day_first = True if match[2] == "." or first == second else shows_day_first(words)
        if day_first is None:
            raise ScheduleError("day and month could be either way round; write it year-month-day")
        day_number, month = (first, second) if day_first else (second, first)
        return date(_year(match[4]), month, day_number)
    raise ScheduleError("write it like 2027-01-02T02:00Z, 020200ZJAN27, now or +2h")


def _year(digits: str) -> int:
    return int(digits) + (2000 if len(digits) == 2 else 0)


def _month(name: str) -> int:
    if name not in _MONTHS:
        raise ScheduleError(f"{name!r} is not a month")
    return _MONTHS[name]


def _midnight(day: date) -> float:
    return (day - EPOCH.date()).days * DAY


def _seconds_of_day(clock: re.Match[str]) -> float:
    """Seconds since the date's midnight in UTC, so an offset can make it negative."""
    hour, minute, second, half, sign, offset_hours, offset_minutes = clock.groups("")
    hours = int(hour)
    if half:
        if not 1 <= hours <= 12:
            raise ScheduleError(f"there is no hour {hours} {half}m")
        hours = hours % 12 + (12 if half == "p" else 0)
    offset = int(offset_hours or 0) * HOUR + int(offset_minutes or 0) * MINUTE
    if offset > 14 * HOUR:
        raise ScheduleError("no zone is more than 14 hours from UTC")
    seconds = _clock(hours, int(minute), float(second.replace(",", ".") or 0))
    return seconds + offset if sign == "-" else seconds - offset


def _clock(hours: int, minutes: int, seconds: float) -> float:
    total = hours * HOUR + minutes * MINUTE + seconds
    if minutes > 59 or seconds >= 61 or total > DAY:
        raise ScheduleError(f"{hours:02}:{minutes:02}:{int(seconds):02} is not a time of day")
    return total
