"""Parse the dates, times and time zones of label rules."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tcc.runtime.errors import TccError
from tcc.runtime.traffic.frames import SECOND_NS

MIN_TIME_NS, MAX_TIME_NS = -(1 << 62), 1 << 62  # the years 1823 and 2116

_OFFSET = r"(?:UTC|GMT)? ?([-+])(\d{1,2})(?::?([0-5]\d))?"
_ZONE_SUFFIX = re.compile(rf"(.*\d:\d\d[\d.,]* ?(?:[AP]M)?) ?({_OFFSET})|(.*) (\w+/[A-Z]\S+)", re.I)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0\d|1[0-2])[0-3]\d(\d{4}|\d{6})?")
_EPOCH = datetime.fromtimestamp(0, UTC)
# Parsing with two defaults shows which fields the text omits.
_DEFAULTS = datetime(1904, 1, 1, 0), datetime(1908, 3, 2, 1)
_EXAMPLE = 'write it as "2017-07-05 09:47", or in seconds since 1970'


def parse_time_zone(text: str | None) -> tzinfo:
    """Parse an IANA name or an offset such as -03:00. None is UTC."""
    if text is None or text.upper() in ("UTC", "GMT", "Z"):
        return UTC
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        if match := re.fullmatch(_OFFSET, text.replace("\N{MINUS SIGN}", "-"), re.I):
            offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
            return timezone(-offset if match[1] == "-" else offset)
        if "/" in text:  # an abbreviation such as EST is ambiguous, and ignores summer time
            return ZoneInfo(text)
    raise TccError(f"unknown time zone {text!r}: write one such as America/Halifax, -03:00 or UTC")


def parse_time(text: str, zone: tzinfo, day: date | None = None, *, is_end: bool = False) -> int:
    """Return `text` in ns since the epoch. `zone` and `day` apply if it omits them.

    A date without a time of day is that day's start or, with `is_end`, its end.
    """
    if re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", text) and not _COMPACT_DATE.fullmatch(text):
        seconds = Decimal(text)
        while seconds >= 10**11:  # it is in ms, us or ns
            seconds /= 1000
        return min(int(seconds * SECOND_NS), MAX_TIME_NS)
    timestamp = _parse_datetime(text, day, is_end)
    timestamp = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=zone)
    if timestamp.utcoffset() != timestamp.replace(fold=1).utcoffset():
        reason = f"occurs twice or never in {timestamp.tzinfo}, since the clocks change"
        raise TccError(f"the time {text!r} {reason}: add its offset, such as -03:00")
    time_ns = (timestamp - _EPOCH) // timedelta(microseconds=1) * 1000
    return max(MIN_TIME_NS, min(time_ns, MAX_TIME_NS))


def parse_date(text: str) -> date:
    return _parse_datetime(text, None, is_end=False).date()


def find_time_zone(text: str) -> tzinfo | None:
    """Return the time zone that `text` states, or None. A number of seconds is in UTC."""
    if re.fullmatch(r"[\d.]+([eE]\+?\d+)?", text) and not _COMPACT_DATE.fullmatch(text):
        return UTC
    return _parse_datetime(text, _EPOCH.date(), is_end=False).tzinfo


def format_time(time_ns: int, zone: tzinfo = UTC) -> str:
    timestamp = (_EPOCH + timedelta(seconds=int(time_ns) // SECOND_NS)).astimezone(zone)
    return f"{timestamp:%Y-%m-%d %H:%M:%S}"


def _parse_datetime(text: str, day: date | None, is_end: bool) -> datetime:
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
        with suppress(ValueError):  # a hundred times faster than dateutil
            return datetime.fromisoformat(text)
    from dateutil import parser  # most specs have no times

    local_text, zone = " ".join(text.split()), None
    if match := _ZONE_SUFFIX.fullmatch(local_text):  # dateutil inverts the sign of UTC+3
        local_text, zone = match[1] or match[6], parse_time_zone(match[2] or match[7])
    local_text, is_midnight = re.subn(r"(?<![\d:])24:00(:00)?$", "00:00", local_text)
    is_year_first = bool(re.match(r"\D*\d{4}", local_text))
    is_dotted = bool(re.match(r"\D*\d\d?\.\d\d?\.\d", local_text))  # only ever day first

    def parse_text(default: datetime, is_day_first: bool) -> datetime:
        try:
            result: datetime = parser.parse(
                local_text,
                default=default,
                dayfirst=(is_day_first or is_dotted) and not is_year_first,
                tzinfos=lambda name, _: name and parse_time_zone(name),
            )
        except (ValueError, OverflowError):
            raise TccError(f"invalid time {text!r}: {_EXAMPLE}") from None
        return result

    timestamp, other_timestamp = (parse_text(default, False) for default in _DEFAULTS)
    if timestamp != parse_text(_DEFAULTS[0], True):
        raise TccError(f"the day and month of {text!r} are ambiguous: {_EXAMPLE}")
    has_time = timestamp.hour == other_timestamp.hour
    if timestamp.date() != other_timestamp.date():
        if not day or not has_time or timestamp.date() != _DEFAULTS[0].date():
            raise TccError(f"the time {text!r} lacks a year, month or day: {_EXAMPLE}")
        timestamp = datetime.combine(day, timestamp.timetz())
    if (is_midnight or (is_end and not has_time)) and timestamp.year < date.max.year:
        timestamp = datetime.combine(timestamp.date() + timedelta(days=1), time(), timestamp.tzinfo)
    return timestamp.replace(tzinfo=zone or timestamp.tzinfo)
