"""Whatever a caller sends, written as each server writes it, the line is read, and as that caller's."""

import json
from datetime import UTC
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.logs import IP, START, caddy, envoy, error, pleasanter, records_of, traefik
from tests.support.variants import long
from throttlewatch.ingest.logs.reader import LogReader

FRAGMENTS = [
    *' "\\[]{},-é',
    " - ",
    " [",
    '" 200 1 "',
    "192.0.2.9 - x",
    "[01/Mar/2026:00:00:00 +0000]",
    " HTTP/1.1",
    ", client: 192.0.2.9, server: b",
    ', dry run by zone "x"',
    '" 200 - 0 0 0 0 "192.0.2.9',
]
TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=4)).map(
    lambda parts: "".join(["a", *parts, "z"])
)


def thorough(*strategies):
    """`given`, with three times the examples in the long run."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [100, *long(300)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies)(check))()

        return test

    return decorate


def read(line, format):
    reader = LogReader("log", zone=UTC)
    records = records_of(reader, [line])
    assert (reader.unreadable.first, reader.format.name) == ([], format)
    return records[0]


def as_nginx(text):
    return "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02X}" for byte in text.encode())


def as_apache(text):
    return as_nginx(text).replace("\\x22", '\\"').replace("\\x5C", "\\\\")


@thorough(st.sampled_from([as_nginx, as_apache]), TEXT, TEXT, TEXT, TEXT)
def test_combined(escaped, user, path, referrer, agent):
    target = escaped(quote(path, safe='"\\[]{},é'))
    entry = read(
        f'{IP} - {escaped(user)} [02/Mar/2026:10:00:00 +0000] "GET /{target}?a HTTP/1.1" 429 0 '
        f'"{escaped(referrer)}" "{escaped(agent)}"',
        "combined",
    )
    assert (entry.epoch_seconds, entry.ip, entry.status) == (START, IP, 429)
    assert (entry.user, entry.path, entry.user_agent) == (user, f"/{path}", agent)


@thorough(TEXT, TEXT)
def test_nginx_error(query, referrer):
    entry = read(f'{error(path=f"/login?{query}")}, referrer: "{referrer}"', "nginx-error")
    assert (entry.epoch_seconds, entry.ip, entry.policy, entry.enforced, entry.path) == (
        START,
        IP,
        "login",
        True,
        "/login",
    )


@thorough(TEXT, TEXT.filter(lambda text: '" "' not in text), TEXT)
def test_envoy(query, claimed, agent):
    line = envoy(forwarded_for=f"{claimed},{IP}").replace("curl/8.5", agent).replace("secret", query.replace(" ", "+"))
    entry = read(line, "envoy")
    assert (entry.ip, entry.status, entry.refused, entry.path) == (IP, 429, True, "/api/7")


@given(TEXT)
def test_json_formats(text):
    request = {"client_ip": IP, "method": "GET", "uri": f"/{quote(text)}?a"}
    for format, line in {
        "caddy": caddy(request=request, user_id=text),
        "traefik": traefik(RequestPath=request["uri"], ClientUsername=text),
        "pleasanter": pleasanter(PartitionKey=f"user:{text}", RequestPath="/a?b"),
    }.items():
        entry = read(json.dumps(json.loads(line), ensure_ascii=False), format)
        assert (entry.user, entry.path, entry.status) == (text, "/a" if format == "pleasanter" else f"/{text}", 429)
