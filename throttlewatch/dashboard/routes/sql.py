"""The SQL console and its API. Every query goes through the guard."""

from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from throttlewatch.analytics.queries.pages import console
from throttlewatch.analytics.queries.pages.scope import TRAFFIC_FILTERS
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.analytics.user_sql.guard import MAX_QUERY_BYTES, QueryBusy, QueryRefused, run_query
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentStore, download, json_response, page, panel, read_body

ROWS_SHOWN, ROWS_DOWNLOADED = 1000, 100_000

router = APIRouter()
page(router, "/sql", "sql.html")


@panel(router, "schema")
def schema(store: CurrentStore) -> dict[str, Any]:
    return {"tables": console.schema(store)}


@panel(router, "examples")
def examples(view: CurrentView) -> dict[str, Any]:
    return {"examples": console.examples(view.scope.only(*TRAFFIC_FILTERS))}


@panel(router, "result")
def result(store: CurrentStore, sql: str = "") -> dict[str, Any]:
    try:
        return vars(run_query(store, sql, max_rows=ROWS_SHOWN)) | {"download_limit": ROWS_DOWNLOADED}
    except (QueryRefused, QueryBusy) as error:
        return {"error": str(error)}


@router.post("/api/sql")
async def query(request: Request, store: CurrentStore) -> Response:
    sql = (await read_body(request, MAX_QUERY_BYTES)).decode(errors="surrogateescape")
    return json_response(await run_in_threadpool(run_query, store, sql))


@router.get("/api/sql.{format}")
def as_file(store: CurrentStore, format: Literal["csv", "json"], sql: str = "") -> Response:
    """A file that was cut short says so in its name."""
    found = run_query(store, sql, max_rows=ROWS_DOWNLOADED)
    name = f"query-first-{ROWS_DOWNLOADED}-rows.{format}" if found.truncated else f"query.{format}"
    if format == "csv":
        return download(to_csv(found.columns, found.rows), name, "text/csv")
    records = [dict(zip(found.columns, row, strict=True)) for row in found.rows]
    return download(msgspec.json.encode(records), name, "application/json")
