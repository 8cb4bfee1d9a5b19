"""Searching and paging through rejections and login attempts, and where they come from."""

from typing import Any

from fastapi import APIRouter

from throttlewatch.analytics.queries.pages import search
from throttlewatch.analytics.queries.pages.locations import top_locations
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, Limit, page, panel

router = APIRouter()
page(router, "/events", "events.html")


@panel(router, "events")
def events(
    view: CurrentView, store: CurrentStore, before: str = "", limit: Limit = 50, table: search.Table = "rejections"
) -> dict[str, Any]:
    return search.page(store, view.scope, limit, before, table)


@panel(router, "attempts")
def attempts(view: CurrentView, store: CurrentStore, limit: Limit = 10) -> dict[str, Any]:
    return search.page(store, view.scope, limit, table="attempts") | search.attempt_totals(store, view.scope)


@panel(router, "locations")
def locations(view: CurrentView, store: CurrentStore, limit: Limit = 8) -> dict[str, Any]:
    return top_locations(store, view.scope, limit)
