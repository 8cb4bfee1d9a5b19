"""Offenders: the lists, one in detail, and their exports."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages import offenders, ranking
from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.queries.spellings import other_spellings
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import CurrentStore, Limit, download, page, panel, render
from throttlewatch.overrides.deny_list import DenyList, build_deny_list

DEFAULT_LIMIT = 25

router = APIRouter()
page(router, "/offenders", "offenders.html")


@router.get("/offender")
def offender(request: Request, view: CurrentView) -> Response:
    kind = next((kind for kind in ("client", "ip", "network") if kind in view.query), None)
    return render(request, "offender.html", view, kind=kind) if kind else RedirectResponse(view.link("/offenders"))


@panel(router, "offenders")
def top(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    return ranking.top(store, view.scope, by, limit)


@panel(router, "addresses")
def addresses(view: CurrentView, store: CurrentStore, limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    found = ranking.top_of_each(store, view.scope, ["ip", "network"], limit)
    return {"ip": found["ip"], "network": found["network"]}


@panel(router, "profile")
def profile(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return offenders.profile(store, view.scope) | {"other_spellings": other_spellings(store, view.scope)}


@panel(router, "facet")
def facet(view: CurrentView, store: CurrentStore, by: offenders.Facet, limit: Limit = 8) -> dict[str, Any]:
    return {"by": by, **offenders.facet(store, view.scope, by, limit)}


@panel(router, "deny-list")
def deny_list(
    request: Request, view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT
) -> dict[str, Any]:
    return vars(_deny_list(request, view, store, by, limit))


@router.get("/api/deny-list.conf")
def deny_list_file(
    request: Request, view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT
) -> Response:
    start, end = utc_datetime(view.scope.start), utc_datetime(view.scope.end)
    heading = f"Throttlewatch: the top {limit} by {by}, from {start:%F %H:%M} to {end:%F %H:%M} UTC"
    heading += "".join(f", {name} {value}" for name, value in view.scope.filters.items())
    return download(_deny_list(request, view, store, by, limit).for_nginx(heading), "deny-list.conf", "text/plain")


@router.get("/api/offenders.csv")
def as_csv(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> Response:
    rows = ranking.top(store, view.scope, by, limit, trends=False)["rows"]
    cells = ((row["name"], row["rejections"], row["log_only"]) for row in rows)
    return download(to_csv([by, "rejections", "log_only"], cells), "offenders.csv", "text/csv")


def _deny_list(request: Request, view: View, store: EventStore, by: Caller, limit: int) -> DenyList:
    names = [row["name"] for row in ranking.top(store, view.scope, by, limit, trends=False)["rows"]]
    behind = offenders.addresses_of(store, view.scope, by, names) if names else []
    return build_deny_list(behind, request.app.state.settings.never_block, whole_networks=by == "network")
