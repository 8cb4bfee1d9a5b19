"""`POST /api/events` and `POST /v1/traces`.

Posts that arrive during one insert share the next, and each is answered after its own. None holds up another for long:
they are parsed in turns, large ones are unpacked apart, and bad lines are stored after everybody's events.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.analytics.writing.writer import Batch, EventWriter
from throttlewatch.ingest.bodies import (
    LARGE_BODY_BYTES,
    MAX_BODY_BYTES,
    MAX_LINES,
    Exceeds,
    too_large,
    too_slow,
    unpack,
    wrong_service,
)
from throttlewatch.ingest.intake_memory import IntakeMemory, Overloaded, Reservation
from throttlewatch.state.people_records import Actor

if TYPE_CHECKING:
    from throttlewatch.ingest.traces import SpanReader

log = logging.getLogger(__name__)

MAX_BAD_BYTES = LARGE_BODY_BYTES
"""Of one post's lines that cannot be stored. The limiter's posts are smaller, so none is ever refused for it."""
MAX_TRACES_BYTES = MAX_BODY_BYTES // 2

_LISTED_BAD_LINES = 100
_SECONDS_TO_SEND = 120
_TURN_SECONDS = 0.01


@dataclass(frozen=True)
class _Post:
    batch: Batch
    stored: Future[None]


class _OtlpRoute(APIRoute):
    """Answers every failure as OTLP has it, a wrong token's too, so that exporters log the cause."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            from throttlewatch.ingest import traces  # Most installations never need Protobuf.

            try:
                return await handle(request)
            except HTTPException as error:
                return traces.failure(error, _media_type(request))

        return answer


class Intake:
    def __init__(self, writer: EventWriter, otlp_trusted_proxies: Sequence[str] = ()) -> None:
        self.router = APIRouter()
        self.router.add_api_route("/api/events", self.post_events, methods=["POST"])
        self.router.add_api_route("/v1/traces", self.post_traces, methods=["POST"], route_class_override=_OtlpRoute)
        self._memory, self._otlp_trusted_proxies = IntakeMemory(), otlp_trusted_proxies
        self._writer = writer
        self._waiting: deque[_Post] = deque()
        # Parsing holds the interpreter's lock, so more threads would add only memory.
        self._parser = ThreadPoolExecutor(1, "intake-parse")
        self._inserter = ThreadPoolExecutor(1, "intake-insert")
        self._unpacking_small = asyncio.Semaphore(2)
        self._unpacking_large, self._parsing_bad_lines, self._storing_bad_lines = (asyncio.Lock() for _ in range(3))
        self._is_failing = False

    @property
    def held_bytes(self) -> int:
        return self._memory.held_bytes

    async def post_events(self, request: Request) -> dict[str, object]:
        """Store event lines. A 200 means that every line is durable, as an event or as a dead letter."""

        def steps(batch: Batch, lines: bytes) -> Iterator[None]:
            if lines.count(b"\n") > MAX_LINES:
                raise too_large(f"has more than {MAX_LINES:,} lines")
            yield from batch.adding_lines(lines, f"POST from {request.client.host if request.client else 'a socket'}")

        batch = await self._take(request, steps, MAX_BODY_BYTES)
        return {
            "accepted": len(batch),
            "dead_letters": sum(bad.count for bad in batch.bad_lines),
            "errors": [
                {"line": int(bad.place.rpartition(":")[2]), "reason": bad.reason}
                for bad in batch.bad_lines[:_LISTED_BAD_LINES]
            ],
        }

    async def post_traces(self, request: Request) -> Response:
        """Store what OTLP's HTTP server spans say."""
        from throttlewatch.ingest import traces

        if (media_type := _media_type(request)) not in (traces.PROTOBUF, traces.JSON):
            raise HTTPException(415, f"Content-Type is {traces.PROTOBUF} or {traces.JSON}")
        outcome, reader = traces.ExportTraceServiceResponse(), self._span_reader
        await self._take(request, partial(reader.adding_spans, media_type, outcome), MAX_TRACES_BYTES)
        return traces.answer(outcome, media_type)

    @cached_property
    def _span_reader(self) -> "SpanReader":
        from throttlewatch.ingest.traces import SpanReader

        return SpanReader(self._otlp_trusted_proxies)

    async def _take(self, request: Request, steps: Callable[[Batch, bytes], Iterator[None]], most_bytes: int) -> Batch:
        try:
            with self._memory.reserve() as reservation:
                body = await self._read(request, reservation, most_bytes)
                body = await self._unpack(body, request.headers.get("Content-Encoding", ""), reservation, most_bytes)
                await self._parse(batch := self._writer.batch(), steps(batch, body))
                _check_services(batch, getattr(request.state, "actor", None))
                await self._store(batch)
        except StoreError:
            raise _try_later("the store is not taking events") from None
        except Overloaded:
            raise _try_later("too many events are waiting to be stored") from None
        return batch

    def close(self) -> None:
        """Finishes the inserts under way."""
        self._parser.shutdown()
        self._inserter.shutdown()

    async def _read(self, request: Request, reservation: Reservation, most_bytes: int) -> bytes:
        pieces, size, declared = [], 0, int(request.headers.get("Content-Length", 0))
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND) as reservation.upload:
                if declared <= most_bytes:
                    async for piece in request.stream():
                        pieces.append(piece)
                        if (size := size + len(piece)) > most_bytes:
                            break
                        self._memory.resize(reservation, size)
        except (ClientDisconnect, TimeoutError):
            raise too_slow() from None
        finally:
            reservation.upload = None
        if max(size, declared) > most_bytes:
            raise too_large(f"is larger than {most_bytes // 2**20} MiB")
        return b"".join(pieces)

    async def _unpack(self, body: bytes, encoding: str, reservation: Reservation, limit: int) -> bytes:
        for turn, most_bytes in (self._unpacking_small, LARGE_BODY_BYTES), (self._unpacking_large, limit):
            if len(body) <= most_bytes:
                async with turn:
                    try:
                        lines = await asyncio.to_thread(unpack, body, encoding, most_bytes)
                    except Exceeds:
                        continue
                    self._memory.resize(reservation, len(lines))
                    return lines
        raise too_large(f"decompresses to more than {limit // 2**20} MiB")

    async def _parse(self, batch: Batch, steps: Iterator[None]) -> None:
        loop = asyncio.get_running_loop()
        while not batch.bad_lines:
            if await loop.run_in_executor(self._parser, _take_a_turn, batch, steps):
                return
        while True:  # Bad lines are slow to parse, so all the posts that have any share one turn.
            async with self._parsing_bad_lines:
                if await loop.run_in_executor(self._parser, _take_a_turn, batch, steps):
                    return

    async def _store(self, batch: Batch) -> None:
        if len(batch):
            self._waiting.append(post := _Post(batch, Future()))
            self._inserter.submit(self._store_waiting)
            await asyncio.shield(asyncio.wrap_future(post.stored))
        if batch.bad_lines:
            only_bad = Batch(batch.now, batch.bad_lines)
            async with self._storing_bad_lines:
                await asyncio.get_running_loop().run_in_executor(self._inserter, self._write, only_bad, 1)

    def _store_waiting(self) -> None:
        if not (posts := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        try:
            batch = self._writer.batch()
            for post in posts:
                batch.add_events_of(post.batch)
            self._write(batch, len(posts))
        except Exception as error:
            for post in posts:
                post.stored.set_exception(error)
        else:
            for post in posts:
                post.stored.set_result(None)

    def _write(self, batch: Batch, posts: int) -> None:
        """Logs the first failure of a series."""
        try:
            self._writer.write(batch, "live")
        except Exception as error:
            if not self._is_failing:
                log.warning("could not store posted events: %s", error, extra={"posts": posts})
            self._is_failing = True
            raise
        self._is_failing = False


def _take_a_turn(batch: Batch, steps: Iterator[None]) -> bool:
    """Whether the post is parsed to its end."""
    ends_at = time.monotonic() + _TURN_SECONDS
    for _ in steps:
        if batch.bad_bytes > MAX_BAD_BYTES:
            first = batch.bad_lines[0]
            raise HTTPException(
                400,
                f"more than {MAX_BAD_BYTES // 2**20} MiB of the lines cannot be read, so none was stored; "
                f"line {first.place.rpartition(':')[2]}: {first.reason}",
            )
        if time.monotonic() >= ends_at:
            return False
    batch.tables()
    return True


def _check_services(batch: Batch, sender: Actor | None) -> None:
    """The whole post is refused, so its sender keeps it until it has the right token."""
    if sender and sender.service:
        for rows in batch.tables().values():
            for service in rows["service"].unique().to_pylist():
                if not sender.may_act_for(service):
                    raise wrong_service(sender, service)


def _media_type(request: Request) -> str:
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _try_later(why: str) -> HTTPException:
    return HTTPException(503, f"{why}: send them again", {"Retry-After": "2"})
