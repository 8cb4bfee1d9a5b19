"""The most refused callers, and their export."""

from typing import Any

from fastapi import APIRouter, Response

from throttlewatch.analytics.queries.pages import ranking
from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, Limit, download, page, panel

DEFAULT_LIMIT = 25

router = APIRouter()
page(router, "/offenders", "offenders.html")


@panel(router, "offenders")
def top(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    return ranking.top(store, view.scope, by, limit)


@panel(router, "addresses")
def addresses(view: CurrentView, store: CurrentStore, limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    found = ranking.top_of_each(store, view.scope, ["ip", "network"], limit)
    return {"ip": found["ip"], "network": found["network"]}


@router.get("/api/offenders.csv")
def as_csv(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> Response:
    rows = ranking.top(store, view.scope, by, limit, trends=False)["rows"]
    cells = ((row["name"], row["rejections"], row["log_only"]) for row in rows)
    return download(to_csv([by, "rejections", "log_only"], cells), "offenders.csv", "text/csv")
