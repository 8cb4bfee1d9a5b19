"""`POST /api/changes`, by which a deploy script or a person notes a change."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.events import Time
from throttlewatch.ingest.bodies import decode_body, read_body, wrong_service
from throttlewatch.server.people.access import Access
from throttlewatch.state import StateUnavailable
from throttlewatch.times import to_time

_LARGEST_BODY_BYTES = 64 * 1024


class NewMark(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    service: str = ""
    at: Time | None = None


def router(store: EventStore, access: Access, clock: Callable[[], float]) -> APIRouter:
    routes, ingest, responder = APIRouter(), access.require("ingest"), access.require("responder")

    @routes.post("/api/changes")
    async def mark(request: Request) -> Response:
        try:
            actor = await ingest(request)
        except HTTPException:
            actor = await responder(request)
        asked = decode_body(await read_body(request, _LARGEST_BODY_BYTES), NewMark)
        if not actor.may_act_for(service := asked.service or actor.service):
            raise wrong_service(actor, service)
        made = await run_in_threadpool(add_mark, store, asked.text, asked.at or to_time(round(clock() * 1000)), service)
        with suppress(StateUnavailable):  # A deploy must not fail for it.
            await access.offload(access.record, actor, "mark", "marked a change", detail=made.text)
        return Response(msgspec.json.encode(made._asdict()), 201, media_type="application/json")

    return routes
