"""The deny list of the offenders in view."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from msgspec import Meta, Struct

from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.dashboard.routes.offenders import DEFAULT_LIMIT
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import CurrentOverrideApi, CurrentStore, Limit, download, panel
from throttlewatch.ingest.bodies import decode_body, read_body
from throttlewatch.overrides.deny_list import DenyList, addresses_in_view, candidates, choose
from throttlewatch.overrides.requests import MOST_AT_ONCE, OverrideRefused

_Addresses = Annotated[list[str], Meta(max_length=2 * MOST_AT_ONCE)]

router = APIRouter()


class Ticks(Struct, forbid_unknown_fields=True):
    """The rows that a page shows."""

    ticked: _Addresses
    unticked: _Addresses = []


async def _ticks(request: Request) -> Ticks:
    return decode_body(await read_body(request, 2**20), Ticks)


def chosen(
    view: CurrentView,
    store: CurrentStore,
    api: CurrentOverrideApi,
    by: Caller = "client",
    limit: Limit = DEFAULT_LIMIT,
) -> DenyList:
    """`tick` and `untick` in the URL are addresses with commas between them."""
    allowlist = api.allowlist()
    ticked, unticked = (set(view.query.get(name, "").split(",")) for name in ("tick", "untick"))
    found = candidates(store, view.scope, addresses_in_view(store, view.scope, by, limit), allowlist, view.now)
    return choose(found, ticked, unticked, allowlist)


Chosen = Annotated[DenyList, Depends(chosen)]


@panel(router, "deny-list")
def deny_list(found: Chosen) -> dict[str, Any]:
    return vars(found)


@router.get("/api/deny-list.conf")
def proposed_file(view: CurrentView, found: Chosen, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> Response:
    return _file(view, found, f"the top {limit} by {by}")


@router.post("/api/deny-list.conf")
def ticked_file(
    view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, ticks: Annotated[Ticks, Depends(_ticks)]
) -> Response:
    """Exactly these addresses, whatever has been stored since they were shown."""
    allowlist = api.allowlist()
    found = candidates(store, view.scope, [*ticks.ticked, *ticks.unticked], allowlist, view.now)
    if guarded := next((row for row in found if row.guarded and row.address in ticks.ticked), None):
        raise OverrideRefused(f"{guarded.address} cannot be denied: {guarded.reason}")
    return _file(view, choose(found, set(ticks.ticked), set(ticks.unticked), allowlist), "the ticked addresses")


def _file(view: View, found: DenyList, title: str) -> Response:
    start, end = utc_datetime(view.scope.start), utc_datetime(view.scope.end)
    heading = f"Throttlewatch: {title}, from {start:%F %H:%M} to {end:%F %H:%M} UTC"
    heading += "".join(f", {name} {value}" for name, value in view.scope.filters.items())
    return download(found.for_nginx(heading), "deny-list.conf", "text/plain")
