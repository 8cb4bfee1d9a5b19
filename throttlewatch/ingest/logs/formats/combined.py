"""The common and combined access logs of nginx and Apache, with whatever was added before or after."""

import re
from dataclasses import replace
from functools import partial

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import (
    ADDRESS,
    IN_QUOTES,
    Format,
    forwarded_among,
    given,
    request_parts,
    unescape,
)
from throttlewatch.ingest.logs.times import TimeParser

# A line that was cut off, as by a crash, runs into the next one.
_NOT_RUN_ON = r"(?![A-Z]++ /|[.:a-f])"
# The usual line, in one step: no prefix, no escapes, and a request line that needs no decoding.
_plain = re.compile(
    r'([0-9a-f.:]++) - ([^ ]++) \[([^]]{26})\] "([A-Z]++) (/[^ ?%#"]*+)(?:\?([^ "]*+))? HTTP/[\d.]++" (\d\d\d) [\d-]++'
    r'(?: "[^"]*+" "([^"]*+)")?+' + _NOT_RUN_ON + "(.*)",
    re.ASCII,
).match

# Before the address may come a byte order mark, the NULs that a truncation leaves, or the hops before it.
_PEER = (
    r"(?P<hops>[^ ]*[\0\ufeff,])?+"
    r"(?P<ip>[0-9A-Fa-f.:]++(?:%\w++)?+(?= )|unix:|(?:[\w.-]++|\[[\w.:]++\])(?::\d++)?+)"
)
_REST = (
    rf' \[(?P<time>[^][]{{16,40}}+)\] (?:"(?P<before_request>[^"]*+)" )??"(?P<request>{IN_QUOTES})" '
    rf'(?P<status>\d\d\d|[0-]) [\d-]++(?: "{IN_QUOTES}" "(?P<user_agent>{IN_QUOTES})")?+{_NOT_RUN_ON}(?P<after>.*)'
)
_USER = r"(?P<user>[^ ]++)"
_LIST = rf'(?:(?:[^",]*+, *+){{0,64}}?{ADDRESS}|-)'
_ENCLOSED = rf'"[^"]*+"|\({_LIST}\)|\[{_LIST}\]'
usual_layout = re.compile(rf"{_PEER} (?P<forwarded>[^ ]++) {_USER}{_REST}").match
# After a virtual host or another prefix, or with spaces in the user's name.
prefixed_layout = re.compile(
    rf'\s*+(?P<prefix>(?:[^\s"]\S*+ ++){{0,12}}?)(?=[^ ]*[.:]|localhost){_PEER} - (?P<user>(?:[^"\\]|\\.)+?|""){_REST}'
).match
_LAYOUTS = (
    usual_layout,
    *(
        re.compile(layout + _REST).match
        for layout in (
            rf"(?P<forwarded>{_ENCLOSED}) {_PEER} - {_USER}",
            rf"{_PEER} - {_USER} (?P<forwarded>{_ENCLOSED}|{_LIST})",
            rf"{_PEER} (?:- )?(?P<forwarded>{_ENCLOSED}|-) - {_USER}",
            rf"{_PEER} - (?P<forwarded>{_LIST}) - {_USER}",
            rf"{_PEER} (?P<forwarded>{_ENCLOSED}|(?!{ADDRESS} - ){_LIST}) {_USER}",
        )
    ),
    prefixed_layout,
)
_ends_in_hops = re.compile(rf"(?:^| )((?:[^ ,]++, *+){{0,64}}{ADDRESS}),? *+$").search

_ingress_nginx = re.compile(r" \d++ [\d.]++ \[[^]]*+\] \[[^]]*+\] [\d.:\[-][^\"]* ([^ \"]++)$").match
_traefik = re.compile(r' \d++ "([^"]*+)" "([^"]*+)" \d++ms\s*+$').search
_fields = re.compile(r'(?:([\w-]++)=)?+(?:"([^"]*+)"|((?:[^ ,]++, ?+)*+[^ ]*+))(?: |$)').findall
_names_forwarded = re.compile(r"xff|fwd|forward|real.?ip|connecting.?ip|client.?ip", re.IGNORECASE).search
_request_id = re.compile(r'[ ="]([0-9a-f]{32})(?:[ "]|$)').search


def read(line: str, times: TimeParser, forwarded_field: int = 0) -> Entry:
    """`forwarded_field` counts from the first after the user agent. With 0 it is looked for."""
    forwarded_for = request_id = ""
    if "\\" not in line and (match := _plain(line)):
        ip, user, time, method, path, query, status, user_agent, after = match.groups("")
    elif match := next(filter(None, (layout(line) for layout in _LAYOUTS)), None):
        parts = match.groupdict("")
        ip, time, status, after = match.group("ip", "time", "status", "after")
        method, path, query = request_parts(parts["request"])
        user, user_agent = unescape(parts["user"]), unescape(parts["user_agent"])
        forwarded_for = _forwarded_before_request(parts)
    else:
        raise ValueError('expected ADDRESS - USER [TIME] "REQUEST" STATUS SIZE')
    if after:
        if traefik_fields(after):
            raise ValueError("the line is Traefik's")
        if ingress := _ingress_nginx(after):
            request_id = given(ingress[1])
        elif after.startswith(' "') and after.find('"', 2) == len(after) - 1:
            forwarded_for = given(after[2:-1]) or forwarded_for
        else:
            forwarded_for = _forwarded_after_agent(after, ip, forwarded_field) or forwarded_for
            request_id = found[1] if (found := _request_id(after)) else ""
    entry = Entry(
        times[time],
        method,
        path,
        "" if ip == "-" else ip,
        # Both servers log the name that a caller claims, even when the password was wrong.
        "" if user == "-" or status == "401" or user == '""' else user,
        0 if status == "-" else int(status),
        query,
        "" if user_agent == "-" else user_agent,
        forwarded_for,
        "",
        None,
        True,
        request_id,
    )
    entry.lacks_status = len(status) == 1
    return entry


def traefik_fields(line: str) -> re.Match[str] | None:
    """The router and the server, if the line ends as Traefik's do."""
    return _traefik(line) if "ms" in line[-8:] else None


def _forwarded_before_request(parts: dict[str, str]) -> str:
    if hops := _ends_in_hops((parts.get("prefix", "") + parts["hops"])[-2048:]):
        return hops[1]
    return forwarded_among([parts.get("forwarded", "").strip('"()[]'), parts["before_request"]], parts["ip"])


def _forwarded_after_agent(after: str, peer: str, position: int) -> str:
    fields = [(name, quoted or bare) for name, quoted, bare in _fields(after.lstrip())]
    if position:
        return given(fields[position - 1][1]) if position <= len(fields) else ""
    if named := [value for name, value in fields if name and _names_forwarded(name)]:
        return given(named[0])
    unnamed = [value for name, value in fields if not name]
    if not after.startswith(' "') or not unnamed:
        return forwarded_among(unnamed, peer)
    # nginx's own `main` format has it first.
    return forwarded_among(unnamed[:1], peer) or forwarded_among(unnamed, peer) or given(unnamed[0])


FORMAT = Format("combined", read, "requests", "access-log", paired=True)


def with_forwarded_field(position: int) -> Format:
    return replace(FORMAT, read=partial(read, forwarded_field=position))
