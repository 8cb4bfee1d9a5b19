"""What routes are made of: their dependencies, pages, panels and downloads."""

from collections.abc import Awaitable, Callable
from operator import attrgetter, contains
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.records import troubled_first
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.pages import coverage
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS
from throttlewatch.dashboard import assets, figures, formatting
from throttlewatch.dashboard.view import CurrentView, View, around, between, caller_filter
from throttlewatch.ingest.bodies import read_body
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.assessment import TITLES
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.people_records import Actor, Role

Data = TypeVar("Data", bound=Callable[..., dict[str, Any]])
_LONGEST_BODY_BYTES = 64 * 1024
_LONGEST_JUMP_SECONDS = 31 * DAY_SECONDS

templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(formatting.FILTERS, caller_filter=caller_filter)
templates.tests["holding"] = contains
templates.globals.update(
    asset=assets.url, figures=figures, between=between, around=around, troubled_first=troubled_first, verdicts=TITLES
)


def from_app(path: str) -> Any:
    """A dependency on an attribute of the application's state."""

    async def find(request: Request) -> Any:
        return attrgetter(path)(request.app.state)

    return Depends(find)


def _requiring(role: Role) -> Callable[[Request], Awaitable[Any]]:
    async def actor(request: Request) -> Any:
        return await request.app.state.access.require(role)(request)

    return actor


async def _raw_body(request: Request) -> bytes:
    return await read_body(request, _LONGEST_BODY_BYTES)


CurrentStore = Annotated[EventStore, from_app("store")]
CurrentAlertApi = Annotated[AlertApi, from_app("alert_api")]
CurrentOverrideApi = Annotated[OverrideApi, from_app("override_api")]
CurrentState = Annotated[StateDatabase, from_app("alert_api.state")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Page = Annotated[int, Query(ge=1, le=10**6, alias="page")]
RawBody = Annotated[bytes, Depends(_raw_body)]

# Each admits that role and those above it, and gives who is asking.
Viewer = Annotated[Actor, Depends(_requiring("viewer"))]
Responder = Annotated[Actor, Depends(_requiring("responder"))]
Admin = Annotated[Actor, Depends(_requiring("admin"))]
ADMIN_ONLY = [Depends(_requiring("admin"))]


def render(request: Request, template: str, view: View | None, status: int = 200, **context: Any) -> HTMLResponse:
    context.update(
        view=view,
        path=request.url.path,
        actor=getattr(request.state, "actor", None),
        csrf_token=request.app.state.access.csrf_token(request),
        theme=request.cookies.get("theme", ""),
        origin=str(request.base_url).rstrip("/"),
    )
    parts = templates.get_template("parts.html").make_module(context)
    return HTMLResponse(templates.get_template(template).render(context, parts=parts), status)


def _where_the_data_is(store: EventStore, view: View) -> dict[str, Any]:
    span = None if view.query else coverage.extent(store, view.scope)
    return latest_range(span) if span and span[1] < view.scope.start else {}


def page(
    router: APIRouter, path: str, template: str, detour: Callable[[EventStore, View], dict[str, Any]] | None = None
) -> None:
    """Serve a frame whose panels load on their own. With no state in the URL, it opens where the data is.

    `detour` may give other changes to make to the URL first.
    """

    @router.get(path)
    def frame(request: Request, view: CurrentView, store: CurrentStore) -> Response:
        try:
            changes = _where_the_data_is(store, view) or (detour and detour(store, view))
        except StoreError:
            changes = None  # The panels will say what is wrong.
        return RedirectResponse(view.here(path, **changes)) if changes else render(request, template, view)


def latest_range(span: tuple[int, int]) -> dict[str, str]:
    first, last = span
    return between(max(first, last - _LONGEST_JUMP_SECONDS), last + 1)


def panel(router: APIRouter, name: str) -> Callable[[Data], Data]:
    """Serve what a function returns as JSON at `/api/panels/NAME`, and as HTML at `/panels/NAME`.

    The function takes parameters as a FastAPI route does. Its answer is `data` in `templates/panels/NAME.html`.
    """

    def register(function: Data) -> Data:
        @router.get(f"/api/panels/{name}")
        def as_json(view: CurrentView, data: Annotated[dict[str, Any], Depends(function)]) -> Response:
            return json_response(between(view.scope.start, view.scope.end) | data)

        @router.get(f"/panels/{name}")
        def as_html(
            request: Request, view: CurrentView, data: Annotated[dict[str, Any], Depends(function)]
        ) -> Response:
            return render(request, f"panels/{name}.html", view, data=data)

        return function

    return register


def json_response(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")


def download(content: str | bytes, filename: str, media_type: str) -> Response:
    return Response(
        content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{filename}"'}
    )
