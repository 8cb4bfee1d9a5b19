"""The common and combined access logs of nginx and Apache."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, request_parts, unescape
from throttlewatch.ingest.logs.times import Times

# A line that was cut off, as by a crash, runs into the next one.
_NOT_RUN_ON = r"(?![A-Z]++ /|[.:a-f])"
# The usual line, in one step: no prefix, no escapes, and a request line that needs no decoding.
_plain = re.compile(
    r'([0-9a-f.:]++) - ([^ ]++) \[([^]]{26})\] "([A-Z]++) (/[^ ?%#"]*+)(?:\?([^ "]*+))? HTTP/[\d.]++" (\d\d\d) [\d-]++'
    r'(?: "[^"]*+" "([^"]*+)"(?: "([^"]*+)")?+)?+' + _NOT_RUN_ON,
    re.ASCII,
).match

_TEXT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
# Before the address may come a byte order mark, the NULs that a truncation leaves, or the hops before it.
_ADDRESS = r"(?:[^ ]*[\0\ufeff,])?+([0-9A-Fa-f.:]++(?:%\w++)?+(?= )|unix:|(?:[\w.-]++|\[[\w.:]++\])(?::\d++)?+)"
_REST = (
    rf' \[([^][]{{16,40}}+)\] "({_TEXT})" (\d\d\d) [\d-]++(?: "{_TEXT}" "({_TEXT})"(?: "([^"]*+)")?+)?+{_NOT_RUN_ON}'
)
_general = re.compile(rf"{_ADDRESS} [^ ]++ ([^ ]++){_REST}").match
# After a syslog prefix or a virtual host, or with spaces in the user's name.
_prefixed = re.compile(
    rf'\s*+(?:[^\s"]\S*+ ++){{0,12}}?(?=[^ ]*[.:]|localhost){_ADDRESS} - ((?:[^"\\]|\\.)+?|""){_REST}'
).match


def read(line: str, times: Times) -> Entry:
    if "\\" not in line and (match := _plain(line)):
        ip, user, time, method, path, query, status, user_agent, forwarded_for = match.groups("")
    elif match := _general(line) or _prefixed(line):
        ip, user, time, request_line, status, user_agent, forwarded_for = match.groups("")
        method, path, query = request_parts(request_line)
        user, user_agent = unescape(user), unescape(user_agent)
    else:
        raise ValueError('expected ADDRESS - USER [TIME] "REQUEST" STATUS SIZE')
    return Entry(
        times[time],
        method,
        path,
        "" if ip == "-" else ip,
        # Both servers log the name that a caller claims, even when the password was wrong.
        "" if user == "-" or status == "401" or user == '""' else user,
        int(status),
        query,
        "" if user_agent == "-" else user_agent,
        "" if forwarded_for == "-" else forwarded_for,
    )


FORMAT = Format("combined", read, "requests", "access-log", paired=True)
