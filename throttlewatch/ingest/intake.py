"""`POST /api/events`. Posts that arrive during one insert share the next, and each is answered after its own."""

import asyncio
import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from fastapi import APIRouter, HTTPException, Request
from starlette.requests import ClientDisconnect

from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.analytics.writing.writer import Batch, EventWriter
from throttlewatch.ingest.bodies import MAX_BODY_BYTES, too_large, unpack

log = logging.getLogger(__name__)

MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
"""Of posts that are not yet answered. Past this, intake is overloaded."""
_LISTED_BAD_LINES = 100
_SECONDS_TO_SEND = 120


@dataclass(frozen=True)
class _Post:
    batch: Batch
    stored: Future[None]


class _Reservation:
    """One post's part of `MAX_HELD_BYTES`. Used only on the event loop."""

    def __init__(self, intake: "Intake") -> None:
        self._intake, self._bytes = intake, 0

    def resize(self, size: int) -> None:
        if size > self._bytes and self._intake.held_bytes + size - self._bytes > MAX_HELD_BYTES:
            raise _try_later("too many events are waiting to be stored")
        self._intake.held_bytes += size - self._bytes
        self._bytes = size


class Intake:
    def __init__(self, writer: EventWriter) -> None:
        self.router = APIRouter()
        self.router.add_api_route("/api/events", self.post_events, methods=["POST"])
        self.held_bytes = 0
        self._writer = writer
        self._waiting: deque[_Post] = deque()
        # Parsing holds the interpreter's lock, so more threads would add only memory.
        self._parser = ThreadPoolExecutor(1, "intake-parse")
        self._inserter = ThreadPoolExecutor(1, "intake-insert")
        self._unpacking = asyncio.Semaphore(2)

    async def post_events(self, request: Request) -> dict[str, object]:
        """Store event lines. A 200 means that every line is durable, as an event or as a dead letter."""
        reservation, loop = _Reservation(self), asyncio.get_running_loop()
        try:
            body = await _read(request, reservation)
            async with self._unpacking:
                body = await asyncio.to_thread(unpack, body, request.headers.get("Content-Encoding", ""))
                reservation.resize(len(body))
            place = f"POST from {request.client.host if request.client else 'a socket'}"
            post = await loop.run_in_executor(self._parser, self._enqueue, body, place)
            await asyncio.shield(asyncio.wrap_future(post.stored))
        except StoreError:
            raise _try_later("the store is not taking events") from None
        finally:
            reservation.resize(0)
        bad_lines = post.batch.bad_lines
        return {
            "accepted": len(post.batch),
            "dead_letters": len(bad_lines),
            "errors": [
                {"line": int(bad.place.rpartition(":")[2]), "reason": bad.reason}
                for bad in bad_lines[:_LISTED_BAD_LINES]
            ],
        }

    def close(self) -> None:
        """Finishes the posts that have been read."""
        self._parser.shutdown()
        self._inserter.shutdown()

    def _enqueue(self, lines: bytes, place: str) -> _Post:
        post = _Post(self._writer.batch(), Future())
        post.batch.add_lines(lines, place)
        post.batch.tables()
        self._waiting.append(post)
        self._inserter.submit(self._store_waiting)
        return post

    def _store_waiting(self) -> None:
        if not (posts := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        try:
            batch = self._writer.batch()
            for post in posts:
                batch.extend(post.batch)
            self._writer.write(batch, "live")
        except Exception as error:
            log.warning("could not store posted events: %s", error, extra={"posts": len(posts)})
            for post in posts:
                post.stored.set_exception(error)
        else:
            for post in posts:
                post.stored.set_result(None)


async def _read(request: Request, reservation: _Reservation) -> bytes:
    pieces, size, declared = [], 0, int(request.headers.get("Content-Length", 0))
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            if declared <= MAX_BODY_BYTES:
                async for piece in request.stream():
                    pieces.append(piece)
                    if (size := size + len(piece)) > MAX_BODY_BYTES:
                        break
                    reservation.resize(size)
    except (ClientDisconnect, TimeoutError):
        raise HTTPException(408, "the body did not arrive whole") from None
    if max(size, declared) > MAX_BODY_BYTES:
        raise too_large(f"is larger than {MAX_BODY_BYTES // 2**20} MiB")
    return b"".join(pieces)


def _try_later(why: str) -> HTTPException:
    return HTTPException(503, f"{why}: send them again", {"Retry-After": "2"})
