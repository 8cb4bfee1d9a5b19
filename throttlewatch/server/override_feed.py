"""The routes from which limiters, firewalls and proxies fetch overrides."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from typing import Annotated, TypeVar

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse

from throttlewatch.events.overrides import FEED_PATH, Feed, FeedReport
from throttlewatch.ingest.bodies import decode_body, read_body, wrong_service
from throttlewatch.overrides import feed
from throttlewatch.server.people.access import Access
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import StateDatabase
from throttlewatch.times import to_time

_FRESH_SECONDS = 0.1
_LARGEST_REPORT_BYTES = 2**21

Result = TypeVar("Result")
Text = Annotated[str, Query(max_length=256)]


class _Feed:
    """However many limiters ask, the database is asked for news ten times a second at most, on threads of its own."""

    def __init__(self, state: StateDatabase, clock: Callable[[], float]) -> None:
        self.state, self._clock = state, clock
        self._threads, self._turn = ThreadPoolExecutor(2, "overrides"), asyncio.Lock()
        self._latest: str | StateUnavailable = ""
        self._fresh_until = 0.0
        self._last_answer: tuple[tuple[str, ...], bytes] = (), b""

    def now(self) -> datetime:
        return to_time(round(self._clock() * 1000))

    async def offload(self, function: Callable[[], Result]) -> Result:
        try:
            return await asyncio.wrap_future(self._threads.submit(function))
        except StateUnavailable as error:
            self._latest, self._fresh_until = error, time.monotonic() + _FRESH_SECONDS
            raise HTTPException(503, str(error)) from None

    async def answer(self, service: str, after: str) -> bytes:
        """The time goes in afterwards, since the rest is shared and may have been encoded long ago."""
        changes = await self._changes(service, after)
        return b'{"now":%.3f,%b' % (self._clock(), changes[1:])

    async def _changes(self, service: str, after: str) -> bytes:
        async with self._turn:
            if time.monotonic() >= self._fresh_until:
                self._latest = await self.offload(partial(feed.latest_cursor, self.state))
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
            if isinstance(self._latest, StateUnavailable):
                raise HTTPException(503, str(self._latest))
            if after == self._latest:
                return msgspec.json.encode(Feed(after))
            if self._last_answer[0] != (question := (service, after, self._latest)):  # Workers ask alike.
                changes = await self.offload(partial(feed.changes, self.state, service, after, self.now()))
                self._last_answer = question, msgspec.json.encode(changes)
            return self._last_answer[1]


def _permitted(request: Request, service: str) -> str:
    if not request.state.actor.may_act_for(service):
        raise wrong_service(request.state.actor, service)
    return service


def router(state: StateDatabase, access: Access, clock: Callable[[], float]) -> APIRouter:
    routes, source = APIRouter(), _Feed(state, clock)
    ingest, viewer = access.require("ingest"), access.require("viewer")

    async def listed_service(request: Request, service: Text = "") -> str:
        """For ingest and viewers. A token for one service need not name it."""
        try:
            actor = await ingest(request)
        except HTTPException:
            actor = await viewer(request)
        return _permitted(request, service or actor.service)

    @routes.get(FEED_PATH, dependencies=[Depends(ingest)])
    async def changes(request: Request, service: Text, after: Text = "") -> Response:
        return Response(await source.answer(_permitted(request, service), after), media_type="application/json")

    @routes.post(FEED_PATH, dependencies=[Depends(ingest)])
    async def report(request: Request) -> Response:
        received = decode_body(await read_body(request, _LARGEST_REPORT_BYTES), FeedReport)
        _permitted(request, received.service)
        await source.offload(partial(feed.note_report, state, received, source.now()))
        return Response(status_code=204)

    @routes.get("/api/blocks.txt")
    async def plain_list(service: Annotated[str, Depends(listed_service)]) -> Response:
        networks = await source.offload(partial(feed.blocked_networks, state, service, source.now()))
        return PlainTextResponse("".join(f"{network}\n" for network in networks))

    @routes.get("/api/blocks.conf")
    async def nginx_file(request: Request, service: Annotated[str, Depends(listed_service)]) -> Response:
        file = partial(feed.blocks_for_nginx, state, service, source.now(), request.state.actor.service)
        return PlainTextResponse(await source.offload(file))

    return routes
