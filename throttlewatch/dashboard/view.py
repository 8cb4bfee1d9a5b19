"""A page's state, all of which is in its URL: the range, the time zone and the filters."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from ipaddress import ip_network
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Request

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.records import Alert
from throttlewatch.analytics.queries.pages.scope import (
    DAY_SECONDS,
    FILTERS,
    HOUR_SECONDS,
    MINUTE_SECONDS,
    NO_ENDPOINT,
    TRAFFIC_FILTERS,
    Scope,
    utc_datetime,
)
from throttlewatch.config.durations import parse_seconds
from throttlewatch.config.zones import named_zone
from throttlewatch.overrides.requests import read_network

DEFAULT_RANGE = "1h"
_TIME_KEYS = ("range", "from", "to")
_CARRIED_BETWEEN_PAGES = (*_TIME_KEYS, "tz", "refresh", *TRAFFIC_FILTERS)
_PAGING_KEYS = ("before", "page")
_LONGEST_RANGE_SECONDS = 9999 * DAY_SECONDS
_LONGEST_FILTER_CHARACTERS = 4096


@dataclass(frozen=True)
class View:
    scope: Scope
    zone: tzinfo
    now: float
    query: Mapping[str, str]
    """The URL's parameters, but for empty ones."""

    @property
    def names_a_range(self) -> bool:
        return any(key in self.query for key in _TIME_KEYS)

    @property
    def preset(self) -> str | None:
        """The length of a range that ends now, such as `1h`."""
        return None if self.query.keys() & {"from", "to"} else self.query.get("range", DEFAULT_RANGE)

    @property
    def refresh_seconds(self) -> int:
        """How often a page asks again; 0 for never. Ranges that cost more are asked less often."""
        if self.query.get("refresh") == "off":
            return 0
        span = self.scope.end - self.scope.start
        return 5 if span <= HOUR_SECONDS else 15 if span <= DAY_SECONDS else 60

    @property
    def last_moment(self) -> datetime:
        return self.local(self.scope.end - 1)

    def local(self, time: datetime | float) -> datetime:
        return (time if isinstance(time, datetime) else utc_datetime(time)).astimezone(self.zone)

    def link(self, path: str, **changes: object) -> str:
        """Another page, with this one's range, zone and traffic filters. A change to None removes a parameter."""
        return _url(path, {key: self.query[key] for key in _CARRIED_BETWEEN_PAGES if key in self.query}, changes)

    def here(self, path: str = "", **changes: object) -> str:
        """This page's whole state with `changes`, back on the first page of any list."""
        return _url(path, {key: value for key, value in self.query.items() if key not in _PAGING_KEYS}, changes)

    def moved(self, start_by: float, end_by: float) -> str:
        """This page with the range's ends moved by so many of its lengths, but not into the future."""
        length = self.scope.end - self.scope.start
        start, end = self.scope.start + length * start_by, self.scope.end + length * end_by
        if end >= self.now:
            return self.here(range=range_text(min(end - start, _LONGEST_RANGE_SECONDS)))
        return self.here(**between(start, end))


def between(start: float, end: float) -> dict[str, str]:
    """The parameters of a fixed range."""
    return {"from": f"{utc_datetime(start):%FT%TZ}", "to": f"{utc_datetime(end):%FT%TZ}"}


def around(alert: Alert, now: float) -> dict[str, str]:
    """The parameters of a range that shows an alert and the hour that led to it. It stays open while it fires."""
    start = alert.fired_at.timestamp() - HOUR_SECONDS
    if alert.resolved_at or alert.history:
        return between(start, (alert.resolved_at or alert.fired_at).timestamp() + 15 * MINUTE_SECONDS)
    return {"from": between(start, now)["from"]}


def caller_filter(name: str) -> dict[str, str]:
    """The parameter of a caller's page, for a name that may be an address or a network."""
    network = read_network(name)
    return {"ip": str(network if network.num_addresses > 1 else network[0])} if network else {"name": name}


def range_text(seconds: float) -> str:
    minutes = math.ceil(seconds / MINUTE_SECONDS)
    if minutes > 1440 and minutes % 1440 == 0:
        return f"{minutes // 1440}d"
    return f"{minutes}m" if minutes % 60 else f"{minutes // 60}h"


def _url(path: str, kept: dict[str, str], changes: dict[str, object]) -> str:
    if changes.keys() & set(_TIME_KEYS):
        kept = {key: value for key, value in kept.items() if key not in _TIME_KEYS}
    query = urlencode({key: value for key, value in (kept | changes).items() if value is not None}, safe=":/")
    return f"{path}?{query}" if query or not path else path


def parse_view(parameters: Mapping[str, str], now: float) -> View:
    """The range is widened to whole minutes, so that it cuts no snapshot in two."""
    query = {key: value for key, value in parameters.items() if value}
    zone = _zone(query.get("tz", "UTC"))
    if "tz" in query:
        query["tz"] = str(zone)
    end = _time(query, "to", zone) if "to" in query else (now // MINUTE_SECONDS + 1) * MINUTE_SECONDS
    start = _time(query, "from", zone) if "from" in query else end - _length(query.get("range", DEFAULT_RANGE))
    if start >= end:
        raise ThrottlewatchError("`from` must be before `to`" if "to" in query else "`from` must be in the past")
    filters = {name: query[name] for name in FILTERS if name in query}
    if any(len(value) > _LONGEST_FILTER_CHARACTERS for value in filters.values()):
        raise ThrottlewatchError(f"a filter is longer than the limit of {_LONGEST_FILTER_CHARACTERS:,} characters")
    if filters.get("mode", "enforced") not in ("enforced", "log_only"):
        raise ThrottlewatchError("`mode` is enforced or log_only")
    if "network" in filters:
        filters["network"] = _network(filters["network"])
    if "country" in filters:
        filters["country"] = filters["country"].strip().upper()
    if "asn" in filters:
        filters["asn"] = _asn(filters["asn"])
    if not re.fullmatch("[^=]+=.+", filters.get("label", "a=b"), re.DOTALL):
        raise ThrottlewatchError("`label` is a name and a value, such as plan=free")
    if filters.get("endpoint") == NO_ENDPOINT:
        filters["endpoint"] = ""
    if typed := filters.pop("q", "").strip():
        filters["q"] = typed
    scope = Scope(
        math.floor(start / MINUTE_SECONDS) * MINUTE_SECONDS, math.ceil(end / MINUTE_SECONDS) * MINUTE_SECONDS, filters
    )
    return View(scope, zone, now, query)


def _zone(text: str) -> tzinfo:
    try:
        return named_zone(text)
    except ValueError as error:
        raise ThrottlewatchError(f"`tz`: {error}") from None


def _time(query: Mapping[str, str], key: str, zone: tzinfo) -> float:
    text = re.sub(r"(?<=:\d\d) (?=\d\d:?\d\d$)", "+", query[key].strip().upper())  # A URL's bare + arrives as a space.
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ThrottlewatchError(f"`{key}`: {query[key]!r} is not a time such as 2027-01-31T10:00:00Z") from None
    if not 1970 <= time.year < 2100:
        raise ThrottlewatchError(f"`{key}`: the year must be from 1970 to 2099")
    return max(time.replace(tzinfo=time.tzinfo or zone).timestamp(), 0)


def _length(text: str) -> float:
    with suppress(ValueError):
        if MINUTE_SECONDS <= (seconds := parse_seconds(text)) <= _LONGEST_RANGE_SECONDS:
            return seconds
    raise ThrottlewatchError(f"`range`: {text!r} is not a length from 1m to 9999d, such as 15m, 6h or 30d")


def _network(text: str) -> str:
    """The /24 or /48 that `text` names. Rows are grouped by no other size, so any other would be miscounted."""
    with suppress(ValueError):
        network = ip_network(text.strip(), strict=False)
        if network.prefixlen == {4: 24, 6: 48}[network.version]:
            return str(network)
    raise ThrottlewatchError(f"`network`: {text!r} is not a /24 or a /48, such as 203.0.113.0/24 or 2001:db8::/48")


def _asn(text: str) -> str:
    """The number, which may have `AS` before it and the holder's name after."""
    number = re.fullmatch(r"(?:AS)?([0-9]{1,10})(?: .*)?", text.strip().upper(), re.DOTALL)
    if not number or not 0 < int(number[1]) < 2**32:
        raise ThrottlewatchError(f"`asn`: {text!r} is not the number of an autonomous system, such as 64496")
    return number[1]


async def _view_of(request: Request) -> View:
    return parse_view(request.query_params, request.app.state.clock())


CurrentView = Annotated[View, Depends(_view_of)]
