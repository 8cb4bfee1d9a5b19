"""HAProxy's `option httplog` and `option httpslog`."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, forwarded_among, request_parts
from throttlewatch.ingest.logs.times import TimeParser

_START = r"(?:\S*+ ){0,12}?(\S+):\d++ \[(\d\d/[A-Za-z]{3}/\d{4}:\d\d:\d\d:\d\d)(\.\d++)?+\] "
_request = re.compile(
    _START + r"([^ ~]++)~?+ \S++ [-+/\d]++ (-1|\d{1,3}) \+?+\d++ \S++ \S++ (\S)\S{3} [+/\d]++ [/\d]++ "
    # A line that is longer than the log's `len` has no closing quote.
    r'(?:\{([^}]*+)(?:\} |$))?+(?:\{[^}]*+(?:\} |$))?+(?:"([^"]*+)|$)',
    re.ASCII,
).match
_connection = re.compile(_START + r"(?:\S++ \S++ [-+\d]++/[-+\d]++/[-+\d]++ \S++ \S\S |\S+: )", re.ASCII).match
_ESCAPE = re.compile(r"#([0-9A-F]{2})")
_ENDED_BY_HAPROXY = "PL"
"""The first letter of the termination state, when the proxy denied the request or answered it itself."""


def read(line: str, times: TimeParser) -> Entry | None:
    match = _request(line)
    if not match:
        if _connection(line):
            return None
        raise ValueError('expected ADDRESS:PORT [TIME] FRONTEND BACKEND/SERVER TIMERS STATUS ... "REQUEST"')
    ip, time, fraction, frontend, status, ended_by, captured, request_line = match.groups("")
    if "#" in request_line:
        request_line = _ESCAPE.sub(r"%\1", request_line)
    method, path, query = request_parts(request_line)
    return Entry(
        times[time] + float(fraction or 0),
        method,
        path,
        ip,
        "",
        max(0, int(status)),
        query,
        "",
        captured and forwarded_among(captured.split("|"), ip),
        frontend,
        None if ended_by in _ENDED_BY_HAPROXY else False,
    )


FORMAT = Format("haproxy", read, "requests", "haproxy")
