"""The common and combined access logs of nginx and Apache."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, method_and_path, unescape
from throttlewatch.ingest.logs.times import Times

_CALLER = r"([^ ]++) [^ ]++ ([^ ]++)"
# After a syslog prefix or a virtual host, or with spaces in the user's name.
_PREFIXED_CALLER = r'\s*+(?:\S++ ++){0,12}?((?=[^ ]*[.:]|localhost)\S++) - ([^"]{1,1024}?|"")'
_ESCAPED_TEXT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'


def _pattern(caller: str, text: str) -> re.Pattern[str]:
    return re.compile(
        rf'{caller} \[([^]]{{16,40}}+)\] "({text})" (\d\d\d) [\d-]++(?: "{text}" "({text})"(?: "([^"]*+)")?)?'
    )


_plain = _pattern(_CALLER, r'[^"]*+').match
_escaped = _pattern(_CALLER, _ESCAPED_TEXT).match
_prefixed = _pattern(_PREFIXED_CALLER, _ESCAPED_TEXT).match


def read(line: str, times: Times) -> Entry:
    escapes = "\\" in line
    match = (_escaped(line) if escapes else _plain(line)) or _prefixed(line)
    if not match:
        raise ValueError('expected ADDRESS - USER [TIME] "REQUEST" STATUS SIZE')
    ip, user, time, request_line, status, user_agent, forwarded_for = match.groups("")
    request_line, _, query = request_line.partition("?")
    method, path = method_and_path(request_line)
    return Entry(
        times[time],
        method,
        path,
        "" if ip == "-" else ip,
        # Both servers log the name that a caller claims, even when the password was wrong.
        "" if user == "-" or status == "401" or user == '""' else unescape(user),
        int(status),
        query and query.partition(" ")[0],
        "" if user_agent == "-" else unescape(user_agent) if escapes else user_agent,
        "" if forwarded_for == "-" else forwarded_for,
    )


FORMAT = Format("combined", read, "requests", "access-log", paired=True)
