"""HTTP/1.1 straight on the parser. Under an ASGI server, a request would cost several times its decision."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable
from http import HTTPStatus
from typing import Any

import httptools
import msgspec

MOST_BYTES = 4 * 2**20
"""Of unanswered requests on a connection. It is above what any of the proxies lets a caller send as headers."""

_STATUS_LINES = {int(status): f"HTTP/1.1 {status} {status.phrase}\r\n".encode() for status in HTTPStatus}

Answer = tuple[int, Iterable[bytes], bytes]
"""The status, the lines of the headers but for the length, and the body."""
_Step = Coroutine[asyncio.Future[Any], None, Answer]


class Call(msgspec.Struct, gc=False):
    """One request to the gate."""

    headers: dict[bytes, list[bytes]]
    target: bytes = b""
    method: bytes = b""
    body: bytes = b""
    keeps_alive: bool = False
    may_queue: bool = False
    """If so, it is cancelled when its sender hangs up."""


def json_answer(status: int, content: object) -> Answer:
    return status, [b"content-type: application/json"], msgspec.json.encode(content)


def error(status: int, cause: str) -> Answer:
    return json_answer(status, {"error": cause})


class GateConnection(asyncio.Protocol):
    """Answers its calls in order. It never closes an idle connection, since a proxy takes that for an outage."""

    def __init__(self, answer: Callable[[Call], _Step]) -> None:
        self._answer, self._call = answer, Call(defaultdict(list))
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpRequestParser(self)
        self._calls: deque[Call] = deque()
        self._step: _Step | None = None
        self._unanswered_bytes, self._is_broken = 0, False

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if self._step is not None and self._calls[0].may_queue:
            self._calls.clear()
            self._step.close()
        del self._parser

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._is_broken:
            return None
        self._unanswered_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:  # Java's client offers HTTP/2, and the parser skips the body.
            return self.data_received(_without_upgrade(self._calls.pop()) + data[upgrade.args[0] :])
        except httptools.HttpParserError as cause:
            return self._give_up(400, f"this is not HTTP/1.1: {cause}")
        if self._unanswered_bytes > MOST_BYTES:
            self._give_up(413, f"a request may have {MOST_BYTES // 2**20} MiB at most")
        elif self._calls and self._step is None:
            self._resume()
        return None

    def on_url(self, part: bytes) -> None:
        self._call.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._call.headers[name.lower()].append(value)

    def on_message_complete(self) -> None:
        call, self._call = self._call, Call(defaultdict(list))
        call.method, call.keeps_alive = self._parser.get_method(), self._parser.should_keep_alive()
        if self._body:
            call.body = b"".join(self._body)
            self._body.clear()
        self._calls.append(call)

    def _resume(self, _awaited: object = None) -> None:
        """Run the answers up to their next wait. A task for each would cost as much as the decision."""
        calls, transport = self._calls, self._transport
        while calls:
            step = self._step = self._step or self._answer(calls[0])
            try:
                return step.send(None).add_done_callback(self._resume)
            except StopIteration as end:
                call, self._step = calls.popleft(), None
                if self._is_broken or transport.is_closing():
                    return calls.clear()
                transport.write(_encode(end.value, call.method != b"HEAD"))
                if not call.keeps_alive:
                    calls.clear()
                    transport.close()
        self._unanswered_bytes = 0
        return None

    def _give_up(self, status: int, cause: str) -> None:
        """The rest is read and dropped. A reset would look like an outage, and the proxy would admit the request."""
        self._is_broken, (_, headers, body) = True, error(status, cause)
        self._transport.write(_encode((status, [*headers, b"connection: close"], body), True))
        self._transport.write_eof()


def _without_upgrade(call: Call) -> bytes:
    lines = [b"%s: %s\r\n" % (name, each) for name in call.headers.keys() - {b"upgrade"} for each in call.headers[name]]
    return b"%s %s HTTP/1.1\r\n%s\r\n" % (call.method.replace(b"CONNECT", b"GET"), call.target, b"".join(lines))


def _encode(answer: Answer, with_body: bool) -> bytes:
    status, headers, body = answer
    lines = b"\r\n".join([*headers, b"content-length: %d\r\n\r\n" % len(body)])
    return (_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status) + lines + (body if with_body else b"")
