"""A clock that tests move, a sink that keeps events, a way to call ASGI applications, and the manual's files."""

import asyncio
import inspect
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings

from tests.support.manual import page
from throttlewatch import events

START = 1_800_000_000
"""On a whole minute."""
ANN, BOB = "203.0.113.7", "203.0.113.8"


class Clock:
    def __init__(self):
        self.microseconds = START * 10**6
        self.on_change = lambda: None

    def __call__(self):
        return self.microseconds / 1e6

    def advance(self, seconds):
        self.microseconds += round(seconds * 1e6)
        self.on_change()


class Collector:
    """Keeps events as a reader would get them, so one that breaks the format fails the test."""

    def __init__(self, path=None):
        self.events = [events.decoder.decode(line) for line in path.read_bytes().splitlines()] if path else []

    def send(self, batch):
        self.events += map(events.decoder.decode, events.encode_lines(batch).splitlines())

    def dropped(self):
        return 0, 0

    def close(self):
        pass

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def rejections(self):
        return self.of(events.Rejection)

    def counts(self):
        """`(requests, rejected, would_reject)` by policy and endpoint, over all intervals."""
        columns = Counter(), Counter(), Counter()
        for row in self.of(events.Snapshot):
            for column, count in zip(columns, (row.requests, row.rejected, row.would_reject), strict=True):
                column[row.policy, row.endpoint] += count
        return {row: tuple(column[row] for column in columns) for row in columns[0]}


def sampled(few, many, **strategies):
    """`given`, for a test with fixtures. `make test` tries `few` examples, and `make test-long` `many`."""

    def decorate(test):
        @pytest.mark.parametrize("examples", [few, pytest.param(many, marks=pytest.mark.long)])
        def run(examples, **fixtures):
            def example(**drawn):
                test(**fixtures, **drawn)

            settings(max_examples=examples)(given(**strategies)(example))()

        names = ["examples", *(name for name in inspect.signature(test).parameters if name not in strategies)]
        run.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return run

    return decorate


def admitted(call, times):
    """How many of so many calls are allowed."""
    return sum(call().allowed for _ in range(times))


async def acall(app, path="/", method="GET", ip=ANN, headers=None, chunks=(b"",), on_send=None, leave=None, **extra):
    """One request. The client disconnects when the event `leave` is set."""
    path, _, query = path.partition("?")
    pairs = headers.items() if isinstance(headers, dict) else headers or ()
    scope = {
        "type": "http",
        "asgi": {"spec_version": "2.3"},
        "method": method,
        "path": path,
        "query_string": query.encode(),
        "headers": [(name.lower().encode(), value.encode()) for name, value in pairs],
        "client": ip and (ip, 50_000),
        **extra,
    }
    unsent, reply = list(chunks), SimpleNamespace(status=None, headers={}, body=b"")

    async def receive():
        if unsent:
            return {"type": "http.request", "body": unsent.pop(0), "more_body": bool(unsent)}
        await (leave or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if "status" in message:
            reply.status = message["status"]
            reply.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        reply.body += message.get("body", b"")
        if on_send:
            on_send(message)

    await app(scope, receive, send)
    return reply


def call(app, *args, **kwargs):
    return asyncio.run(acall(app, *args, **kwargs))


async def echo(scope, receive, send):
    """An application that answers with the request's body."""
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body})


async def settled():
    """Let every task that can run without waiting do so."""
    for _ in range(30):
        await asyncio.sleep(0)


def set_up_django():
    """A process has one set of settings. Tests lay their own over these."""
    import django
    from django.conf import settings

    if not settings.configured:
        settings.configure(ALLOWED_HOSTS=["*"], SECRET_KEY="test", LOGGING_CONFIG=None)
        django.setup()


def write_manual_files(directory):
    """Save each example of the integration page under the name in its first line. Those of one name are joined."""
    for name, text in re.findall(r"```\w+\n# ([\w.]+\.(?:py|yaml))\b.*\n((?s:.*?))```", page("integration.md")):
        with (directory / name).open("a") as file:
            file.write(text)
