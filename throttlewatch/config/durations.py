"""Lengths of time, as people write them."""

import re
from calendar import monthrange, timegm
from datetime import timedelta
from decimal import Decimal
from time import gmtime

from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

MONTH_SECONDS = 2_629_746.0
"""The mean length of a month. As the period of a limit, it stands for the calendar month."""

_UNIT_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in {
        "ms millisecond milliseconds": "0.001",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
        "w week weeks": "604800",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d{1,12}(?:\.\d{1,12})?"
_TIME_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_seconds(value: object) -> float:
    """Read `90`, `90s`, `1.5 minutes`, `hour`, `1h30m`, `00:01:30` or `1.00:00:00` (days first)."""
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(?:(\d{1,3})\.)?(\d{1,4}):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if text in _UNIT_SECONDS:
        return float(_UNIT_SECONDS[text])
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = re.findall(_TIME_PART, text) if re.fullmatch(f"(?:{_TIME_PART}){{1,6}}", text) else []
    if not parts or any(unit not in _UNIT_SECONDS for _, unit in parts):
        raise ValueError("write a length of time like 30s, 5m, 1h30m, 1d or 00:05:00")
    return float(sum(Decimal(number) * _UNIT_SECONDS[unit] for number, unit in parts))


def month_bounds(epoch_seconds: float) -> tuple[int, int]:
    """When the calendar month that holds this moment begins and ends, in UTC."""
    year, month = gmtime(epoch_seconds)[:2]
    start = timegm((year, month, 1, 0, 0, 0))
    return start, start + monthrange(year, month)[1] * 86_400


def parse_duration(value: object) -> int:
    """Milliseconds, from a length of time as a policy file spells it. A bare 60 could well be meant as minutes."""
    length = round(parse_seconds(value) * SECOND_MS)
    if length and re.fullmatch(r"[\d.]+", str(value).strip()):
        raise ValueError("expected a length of time with its unit, such as 30s, 5m, 1h or 7d")
    if length > 400 * DAY_MS:
        raise ValueError("longer than the limit of 400 days")
    return length


def parse_lifetime(value: object) -> timedelta:
    """How long a silence, an override or a token lasts."""
    if re.fullmatch(r"[\d.]*\s*M", str(value).strip()):
        raise ValueError("`M` could mean minutes or months: write a length like 1m or 30d")
    if (length_ms := parse_duration(value)) < SECOND_MS:
        raise ValueError("it must be above 0, and at least a second")
    return timedelta(milliseconds=length_ms)


def format_duration(length: int) -> str:
    """A number of milliseconds, as `parse_duration` reads it."""
    parts = []
    for unit, size in (("d", DAY_MS), ("h", HOUR_MS), ("m", MINUTE_MS)):
        count, length = divmod(length, size)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts) + (f"{length / SECOND_MS:g}s" if length or not parts else "")
