"""Blocks, changed limits and resets."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from throttlewatch.dashboard.web import RawBody, Responder, decode_body, json_response
from throttlewatch.overrides.api import MOST_IN_FORCE, OverrideApi
from throttlewatch.overrides.orders import Order

router = APIRouter()


async def _override_api(request: Request) -> Any:
    return request.app.state.override_api


CurrentOverrideApi = Annotated[OverrideApi, Depends(_override_api)]


@router.get("/api/overrides")
def listed(
    api: CurrentOverrideApi,
    state: Literal["active", "past"] = "active",
    limit: Annotated[int, Query(ge=1, le=MOST_IN_FORCE)] = 1000,
) -> Response:
    found, in_force = api.listed(past=state == "past", limit=limit)
    response = json_response(api.describe(found))
    response.headers["X-Overrides-In-Force"] = str(in_force)
    return response


@router.post("/api/overrides")
def create(api: CurrentOverrideApi, actor: Responder, body: RawBody) -> Response:
    return json_response(api.describe(api.create([decode_body(body, Order)], actor))[0], 201)


@router.delete("/api/overrides/{override_id}")
def end(api: CurrentOverrideApi, actor: Responder, override_id: str) -> Response:
    api.end(override_id, actor)
    return Response(status_code=204)
