"""Searching and paging through rejections."""

from typing import Any

from fastapi import APIRouter

from throttlewatch.analytics.queries.pages import search
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, Limit, page, panel

router = APIRouter()
page(router, "/events", "events.html")


@panel(router, "events")
def events(view: CurrentView, store: CurrentStore, before: str = "", limit: Limit = 50) -> dict[str, Any]:
    return search.page(store, view.scope, limit, before)
