"""Searching and paging through rejections and login attempts, and where they come from."""

from typing import Any

from fastapi import APIRouter

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages import search
from throttlewatch.analytics.queries.pages.locations import top_locations
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import CurrentStore, Limit, page, panel
from throttlewatch.overrides.requests import read_network

router = APIRouter()


def _to_the_caller(store: EventStore, view: View) -> dict[str, Any]:
    """A search for a caller's whole name shows that caller, and not the others whose names contain it."""
    if "wide" in view.query or "exact" in view.scope.filters:
        return {}
    text = view.scope.filters.get("q", "")
    if "/" in text and (network := read_network(text)):
        return {"q": None, "ip": str(network)}
    name = search.whole_name(store, view.scope)
    return {"q": None, "exact": name} if name else {}


page(router, "/events", "events.html", _to_the_caller)


@panel(router, "events")
def events(
    view: CurrentView, store: CurrentStore, before: str = "", limit: Limit = 50, table: search.Table = "rejections"
) -> dict[str, Any]:
    return search.page(store, view.scope, limit, before, table)


@panel(router, "attempts")
def attempts(view: CurrentView, store: CurrentStore, limit: Limit = 10) -> dict[str, Any]:
    return search.attempts(store, view.scope, limit)


@panel(router, "locations")
def locations(view: CurrentView, store: CurrentStore, limit: Limit = 8) -> dict[str, Any]:
    return top_locations(store, view.scope, limit)
