"""The deny list of the offenders in view."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.dashboard.routes.offenders import DEFAULT_LIMIT
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentOverrideApi, CurrentStore, Limit, download, panel
from throttlewatch.overrides.deny_list import DenyList, candidates, choose

router = APIRouter()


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
    return choose(candidates(store, view.scope, by, limit, allowlist, view.now), ticked, unticked, allowlist)


Chosen = Annotated[DenyList, Depends(chosen)]


@panel(router, "deny-list")
def deny_list(found: Chosen) -> dict[str, Any]:
    return vars(found)


@router.get("/api/deny-list.conf")
def deny_list_file(view: CurrentView, found: Chosen, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> Response:
    start, end = utc_datetime(view.scope.start), utc_datetime(view.scope.end)
    heading = f"Throttlewatch: the top {limit} by {by}, from {start:%F %H:%M} to {end:%F %H:%M} UTC"
    heading += "".join(f", {name} {value}" for name, value in view.scope.filters.items())
    return download(found.for_nginx(heading), "deny-list.conf", "text/plain")
