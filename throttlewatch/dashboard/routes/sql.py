"""The SQL console and its API. Every query goes through the guard."""

from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages import console
from throttlewatch.analytics.queries.pages.scope import TRAFFIC_FILTERS
from throttlewatch.analytics.user_sql.allow_list import read_catalog
from throttlewatch.analytics.user_sql.errors import place_of
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.analytics.user_sql.guard import (
    MAX_QUERY_BYTES,
    QueryBusy,
    QueryRefused,
    QueryResult,
    run_query,
    tables_for,
)
from throttlewatch.dashboard.disconnects import until_disconnect
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, Viewer, download, json_response, page, panel, render
from throttlewatch.ingest.bodies import read_body

ROWS_SHOWN, ROWS_ANSWERED, ROWS_DOWNLOADED = 1000, 10_000, 100_000

router = APIRouter()
page(router, "/sql", "sql.html")


@dataclass(frozen=True)
class Query:
    store: EventStore
    sql: str
    tables: tuple[str, ...]

    def run(self, max_rows: int) -> QueryResult:
        return run_query(self.store, self.sql, tables=self.tables, max_rows=max_rows)

    def explain(self, error: QueryRefused) -> dict[str, Any]:
        place = place_of(error, self.sql)
        return {"place": place and asdict(place)}


async def _tables(actor: Viewer) -> tuple[str, ...]:
    return tables_for(actor)


Tables = Annotated[tuple[str, ...], Depends(_tables)]


async def _query(request: Request, store: CurrentStore, actor: Viewer, sql: str = "") -> AsyncIterator[Query]:
    """The body of a POST, since a long query does not fit in a URL, or else the parameter."""
    if request.method == "POST":
        sql = (await read_body(request, MAX_QUERY_BYTES)).decode(errors="surrogateescape")
    await request.app.state.access.record_query(actor, sql)
    async with until_disconnect(request):
        yield Query(store, sql, tables_for(actor))


CurrentQuery = Annotated[Query, Depends(_query)]


@panel(router, "schema")
def schema(store: CurrentStore, tables: Tables) -> dict[str, Any]:
    return {"tables": console.schema(store, tables), "functions": sorted(read_catalog(store, tables).spellings)}


@panel(router, "examples")
def examples(view: CurrentView) -> dict[str, Any]:
    return {"examples": console.examples(view.scope.only(*TRAFFIC_FILTERS))}


@panel(router, "result")
def result(query: CurrentQuery) -> dict[str, Any]:
    try:
        return vars(query.run(ROWS_SHOWN)) | {"download_limit": ROWS_DOWNLOADED}
    except QueryRefused as error:
        return {"error": str(error), **query.explain(error)}
    except QueryBusy as error:
        return {"error": str(error), "place": None}


@router.post("/panels/result")
def result_of_body(request: Request, view: CurrentView, query: CurrentQuery) -> Response:
    return render(request, "panels/result.html", view, data=result(query))


@router.post("/api/sql")
def answer(query: CurrentQuery) -> Response:
    try:
        return json_response(query.run(ROWS_ANSWERED))
    except QueryRefused as error:
        return json_response({"detail": str(error), **query.explain(error)}, 400)


@router.get("/api/sql.{format}")
@router.post("/api/sql.{format}")
def as_file(query: CurrentQuery, format: Literal["csv", "json"]) -> Response:
    """A file that was cut short says so in its name."""
    found = query.run(ROWS_DOWNLOADED)
    name = f"query-first-{ROWS_DOWNLOADED}-rows.{format}" if found.truncated else f"query.{format}"
    if format == "csv":
        return download(to_csv(found.columns, found.rows), name, "text/csv")
    records = [dict(zip(found.columns, row, strict=True)) for row in found.rows]
    return download(msgspec.json.encode(records), name, "application/json")
