"""Blocks, changed limits and resets."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from throttlewatch import NotFound
from throttlewatch.analytics.engine.store import StoreError, StoreUnavailable
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import (
    Admin,
    CurrentOverrideApi,
    Limit,
    Page,
    Responder,
    json_response,
    panel,
    render,
)
from throttlewatch.events.overrides import OverrideAction
from throttlewatch.ingest.bodies import decode_body, read_body
from throttlewatch.overrides.api import MOST_IN_FORCE, NAMED_LIMITERS, OverrideApi
from throttlewatch.overrides.requests import OverrideRequest
from throttlewatch.state.override_records import Override

_LARGEST_BODY_BYTES = 4 * 2**20
_PAST = {"active": False, "past": True, "all": None}

State = Literal["active", "past", "all"]
Text = Annotated[str, Query(max_length=4096)]

router = APIRouter()


async def _asked(_: Responder, request: Request) -> OverrideRequest | list[OverrideRequest]:
    body = await read_body(request, _LARGEST_BODY_BYTES)
    return (
        decode_body(body, list[OverrideRequest])
        if body.lstrip().startswith(b"[")
        else decode_body(body, OverrideRequest)
    )


Asked = Annotated[OverrideRequest | list[OverrideRequest], Depends(_asked)]


def _as_list(asked: OverrideRequest | list[OverrideRequest]) -> list[OverrideRequest]:
    return asked if isinstance(asked, list) else [asked]


def _not_fetching(api: OverrideApi) -> list[dict[str, Any]] | None:
    """None while ClickHouse is unavailable, when overrides must still be listed and ended."""
    with suppress(StoreError):
        return api.not_fetching()
    return None


@router.get("/overrides")
def overrides_page(request: Request, view: CurrentView) -> Response:
    return render(request, "overrides.html", view)


@router.post("/panels/preview")
def preview_panel(request: Request, view: CurrentView, api: CurrentOverrideApi, asked: Asked) -> Response:
    return render(request, "panels/preview.html", view, data=api.preview(_as_list(asked)))


@panel(router, "overrides")
def overrides_panel(
    api: CurrentOverrideApi,
    state: State = "active",
    action: OverrideAction | None = None,
    q: Text = "",
    alert: Text = "",
    caller_name: Text = "",
    number: Page = 1,
    limit: Limit = 50,
) -> dict[str, Any]:
    fields = {name: value for name, value in (("action", action), ("alert", alert)) if value}
    found, count = api.listed(
        past=_PAST[state], limit=limit, offset=(number - 1) * limit, text=q, caller=caller_name, **fields
    )
    return {"count": count, "page": number, "limit": limit, "rows": override_rows(api, found)}


def override_rows(api: OverrideApi, found: Sequence[Override]) -> list[dict[str, Any]]:
    rows = api.describe(found)
    not_fetching = (_not_fetching(api) or []) if any(row["state"] == "active" for row in rows) else []
    for row in rows:
        concerned = [
            each for each in not_fetching if row["state"] == "active" and row["service"] in ("", each["service"])
        ]
        row.update(not_fetching=concerned[:NAMED_LIMITERS], not_fetching_count=len(concerned))
    return rows


@panel(router, "limiters")
def limiters(request: Request, api: CurrentOverrideApi) -> dict[str, Any]:
    not_fetching = _not_fetching(api)
    services: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: {"fetching": [], "not_fetching": []})
    for follower in api.followers():
        services[follower.service]["fetching"].append({"host": follower.host, "pid": follower.pid})
    for source in not_fetching or ():
        services[source["service"]]["not_fetching"].append({"host": source["host"], "pid": source["pid"]})
    return {
        "rows": [{"service": name, **processes} for name, processes in sorted(services.items())],
        "heartbeats_known": not_fetching is not None,
        "line": f"overrides: {request.app.state.settings.public_url.rstrip('/')}",
    }


@panel(router, "proxies")
def proxies(api: CurrentOverrideApi) -> dict[str, Any]:
    allowlist = api.allowlist()
    lists = {"proxies": allowlist.proxies, "past_the_cap": allowlist.past_the_cap}
    services = sorted({name for each in lists.values() for name in each if each[name]})
    rows = [{"service": name} | {key: [*map(str, each[name])] for key, each in lists.items()} for name in services]
    return {"rows": rows}


@router.get("/api/overrides")
def listed(
    api: CurrentOverrideApi, state: State = "active", limit: Annotated[int, Query(ge=1, le=MOST_IN_FORCE)] = 1000
) -> Response:
    response = json_response(api.describe(api.listed(past=_PAST[state], limit=limit)[0]))
    response.headers["X-Overrides-In-Force"] = str(api.listed(past=False, limit=0)[1])
    return response


@router.get("/api/overrides/{override_id}/limiters")
def all_limiters(api: CurrentOverrideApi, override_id: str) -> Response:
    if not (found := api.listed(past=None, limit=1, id=override_id)[0]):
        raise NotFound("there is no override with this id")
    [described] = api.describe(found, named=None)
    return json_response({name: described[name] for name in ("applied_by", "not_yet_applied_by")})


@router.post("/api/overrides/preview")
def preview(api: CurrentOverrideApi, asked: Asked) -> Response:
    found = api.preview(_as_list(asked))
    if found.impact is None:
        raise StoreUnavailable("ClickHouse is unavailable, so there is no preview")
    said = {name: getattr(found, name) for name in ("doubts", "warnings", "notes")}
    refused = found.refused + ([] if all(one.force for one in _as_list(asked)) else found.doubts)
    return json_response({"from": found.start, "to": found.end, "refused": refused, **said, **vars(found.impact)})


@router.post("/api/overrides")
def create(api: CurrentOverrideApi, actor: Responder, asked: Asked) -> Response:
    saved = api.create(_as_list(asked), actor)
    made = [
        row
        | {"replaced": [old.id for old in one.replaced], "kept": [old.id for old in one.kept], "notes": [*one.notes()]}
        for row, one in zip(api.describe([one.override for one in saved]), saved, strict=True)
    ]
    return json_response(made if isinstance(asked, list) else made[0], 201)


@router.delete("/api/overrides/proxies")
def clear_proxies(api: CurrentOverrideApi, actor: Admin, service: Text) -> Response:
    api.clear_proxies(service, actor)
    return Response(status_code=204)


@router.delete("/api/overrides/{override_id}")
def end(api: CurrentOverrideApi, actor: Responder, override_id: str) -> Response:
    api.end(override_id, actor)
    return Response(status_code=204)
