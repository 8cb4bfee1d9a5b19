"""Searching and paging through rejections."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from throttlewatch.analytics.pages import search
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, page, panel

router = APIRouter()
page(router, "/events", "events.html")


@panel(router, "events")
def events(
    view: CurrentView, store: CurrentStore, before: str = "", limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> dict[str, Any]:
    return search.page(store, view.scope, limit, before)
