"""The access logs of AWS's Application Load Balancer, and CloudFront's standard logs as text or JSON."""

import re
from dataclasses import replace
from urllib.parse import unquote

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import IN_QUOTES, Format, given, request_parts, unescape
from throttlewatch.ingest.logs.formats.json_lines import json_reader
from throttlewatch.ingest.logs.times import TimeParser

_alb = re.compile(
    r"\s*+[a-z2]{2,5} (\S++) \S++ \[?+(\S+?)\]?:\d++ (?:\S++ ){4}(\d{3}|-) (?:\S++ ){3}"
    rf'"({IN_QUOTES})" "({IN_QUOTES})" \S++ \S++ \S++ "({IN_QUOTES})"',
    re.ASCII,
).match

_USUAL_FIELDS = """date time x-edge-location sc-bytes c-ip cs-method cs(Host) cs-uri-stem sc-status cs(Referer)
    cs(User-Agent) cs-uri-query cs(Cookie) x-edge-result-type x-edge-request-id x-host-header cs-protocol cs-bytes
    time-taken x-forwarded-for"""
_is_usual = re.compile(r"\s*+\d{4}-\d\d-\d\d\s++\d\d:\d\d:\d\d\s++[A-Z]{3}").match
_decode = json_reader(dict[str, str | int | float | None])


def read_alb(line: str, times: TimeParser) -> Entry:
    if not (match := _alb(line)):
        raise ValueError(
            'expected TYPE TIME BALANCER CLIENT TARGET, three times, two statuses, two sizes and "REQUEST"'
        )
    time, ip, status, request_line, user_agent, trace_id = match.groups()
    method, path, query = request_parts(request_line)
    entry = Entry(times[time], method, path, ip, "", int(given(status) or 0), query, given(unescape(user_agent)))
    entry.request_id, entry.lacks_status = given(trace_id), not entry.status
    return entry


class CloudFrontReader:
    """A distribution can choose its fields, so the last `#Fields` line says what the next lines hold."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._usual = _USUAL_FIELDS.split()

    def __call__(self, line: str, times: TimeParser) -> Entry | None:
        values = line.lstrip("\ufeff").split() or [""]
        if values[0].startswith("{"):
            found = {name: str(value) for name, value in _decode(line).items() if value is not None}
        elif values[0] in ("#Version:", "#Fields:"):
            self._names = values[1:] if values[0] == "#Fields:" else []
            return None
        elif len(values) == len(self._names):
            found = dict(zip(self._names, values, strict=True))
        elif len(values) >= max(len(self._names), len(self._usual)) and _is_usual(line):
            found = dict(zip(self._usual, values, strict=False))
        else:
            raise ValueError(f"expected {len(self._names) or 33} fields, separated by tabs")
        try:
            time = found.get("timestamp(ms)") or found.get("timestamp") or f"{found['date']}T{found['time']}Z"
            ip, status, stem = found["c-ip"], given(found["sc-status"]), found["cs-uri-stem"]
        except KeyError as error:
            raise ValueError(f"it has no field {error}: add that to the distribution's log") from None
        if status and not (status.isdecimal() and len(status) <= 3):
            raise ValueError(f"{status[:20]!r} is not a status")
        # CloudFront percent-encodes every value, even one that was encoded already.
        method, path, _ = request_parts(f"{found.get('cs-method', 'GET')} {unquote(stem)}")
        query, user_agent, forwarded_for, request_id = [
            unquote(given(found.get(name)))
            for name in ("cs-uri-query", "cs(User-Agent)", "x-forwarded-for", "x-edge-request-id")
        ]
        entry = Entry(times[time], method, path, given(ip), "", int(status or 0), query, user_agent)
        entry.forwarded_for, entry.request_id, entry.lacks_status = (
            unescape(forwarded_for),
            request_id,
            not entry.status,
        )
        return entry


ALB = Format("alb", read_alb, "requests", "alb")
CLOUDFRONT = Format("cloudfront", CloudFrontReader(), "requests", "cloudfront")


def for_one_log(format: Format) -> Format:
    return replace(format, read=CloudFrontReader())
