"""Times as logs write them."""

import re
import time
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from throttlewatch.ingest.logs.entries import LogError

EARLIEST_EPOCH_SECONDS = datetime(2000, 1, 1, tzinfo=UTC).timestamp()
MAX_AHEAD_SECONDS = 86_400

_MONTHS = {name: f"{at:02}" for at, name in enumerate(re.findall("...", "janfebmaraprmayjunjulaugsepoctnovdec"), 1)}
_COMMON = re.compile(r"(\d\d?)/([A-Za-z]{3})/(\d{4})[: ]([\d:.]+) ?(\S*)")
_MAX_CACHED_TIMES = 4096
_DISORDER_SECONDS = 60
_number = re.compile(r"[0-9]{9,}+(?:\.[0-9]++)?").fullmatch


def time_zone(name: str) -> tzinfo:
    """The zone for a name such as Asia/Tokyo, or an offset such as +09:00."""
    try:
        if name.upper() in ("UTC", "Z"):
            return UTC
        if offset := re.fullmatch(r"([+-])(\d\d?):?([0-5]\d)?", name):
            return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise LogError(f"{name!r} is not a time zone; write UTC, Asia/Tokyo or +09:00") from None


class TimeParser(dict[str, float]):
    """`times[text]` is epoch seconds, or raises ValueError. One log's times are looked up in the log's order.

    A time with no zone is in `zone`, or else local. In the hour that the end of summer time repeats, it is the
    earlier reading, unless the log is known to have `reached` a later time.
    """

    def __init__(self, zone: tzinfo | None = None) -> None:
        self._zone = zone
        self.reached = 0.0
        self.in_doubt = False
        """A time in the repeated hour was taken for the earlier one, and none since has shown the clock go back."""
        self.assumed_zone = ""
        """Set once a time with no zone has been read."""

    def utc_by_default(self, text: str) -> float:
        """For a server that writes UTC without saying so."""
        return self._parse(text, self._zone or UTC)

    def __missing__(self, text: str) -> float:
        if text[19:20] == "." and text[-1] == "Z":  # The usual time with a fraction, which seldom comes again.
            try:
                return plausible(datetime.fromisoformat(text).timestamp())
            except ValueError:
                pass
        return self._parse(text, self._zone)

    def _parse(self, text: str, zone: tzinfo | None) -> float:
        if _number(text):
            return from_epoch_number(float(text))
        try:
            if common := _COMMON.fullmatch(text):
                day, month, year, clock, offset = common.groups()
                moment = datetime.fromisoformat(f"{year}-{_MONTHS[month.lower()]}-{day:0>2}T{clock}{offset}")
            else:
                moment = datetime.fromisoformat(text.replace("/", "-").upper())
            if moment.tzinfo:
                first = second = moment.timestamp()
            else:
                first, second = (moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
                self.assumed_zone = str(zone or f"local time ({'/'.join(dict.fromkeys(time.tzname))})")
        except (KeyError, ValueError, OverflowError):
            raise ValueError(f"{text[:40]!r} is not a time") from None
        if first < second:
            self.in_doubt = first >= self.reached - _DISORDER_SECONDS
            self.reached = plausible(first if self.in_doubt else second)
            return self.reached
        if len(self) >= _MAX_CACHED_TIMES:
            self.clear()
        self.reached = plausible(first)
        if zone is self._zone:
            self[text] = first
        return first


def from_epoch_number(number: float) -> float:
    """Seconds, from a count of seconds, milliseconds, microseconds or nanoseconds."""
    return plausible(number / (1 if number < 1e11 else 1e3 if number < 1e14 else 1e6 if number < 1e17 else 1e9))


def plausible(seconds: float) -> float:
    """Refuse the time of a clock that was never set, or is far ahead."""
    if not EARLIEST_EPOCH_SECONDS <= seconds <= time.time() + MAX_AHEAD_SECONDS:
        raise ValueError("the time is before 2000 or more than a day ahead")
    return seconds
