"""ClickHouse's HTTP protocol for its drivers, read-only and behind the guard. The password is a token."""

import asyncio
import re
import threading

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine import http_protocol as protocol
from throttlewatch.analytics.user_sql.drivers import run_for_driver
from throttlewatch.analytics.user_sql.guard import MAX_QUERY_BYTES, QueryBusy, QueryCancelled, QueryRefused, tables_for
from throttlewatch.dashboard.disconnects import until_disconnect
from throttlewatch.ingest.bodies import read_body

_MAX_BODY_BYTES = 4 * MAX_QUERY_BYTES  # A query and its parameters, as a form.
_MAX_THREADS = 6
_TOO_MANY_QUERIES, _NETWORK_ERROR, _CANCELLED = 202, 210, 394
_KILL = re.compile(rb"\s*KILL QUERY\s+(?:SYNC\s+)?WHERE query_id\s*=\s*'([^'\\]*)'[\s\w;]*", re.IGNORECASE)


def router() -> APIRouter:
    routes = APIRouter(prefix="/clickhouse", include_in_schema=False)
    threads = asyncio.Semaphore(_MAX_THREADS)  # The rest wait without one, which leaves threads for ingest.
    running: dict[tuple[str, str], threading.Event] = {}

    @routes.get("/ping")
    async def ping() -> Response:
        return Response(protocol.PING, media_type="text/plain")

    @routes.api_route("", methods=["GET", "POST"])
    @routes.api_route("/", methods=["GET", "POST"])
    async def statement(request: Request) -> Response:
        try:
            return await answer(request)
        except (HTTPException, ThrottlewatchError) as error:
            return _failure(error)

    async def answer(request: Request) -> Response:
        access, password = request.app.state.access, protocol.read_password(request.url.query, request.headers)
        actor = await access.identify(password, request.client.host if request.client else "")
        if not (actor and actor.may("viewer")):
            raise QueryRefused("the password must be a token that may read", protocol.AUTHENTICATION_FAILED)
        try:
            query = protocol.read_query(request.url.query, request.headers, await read_body(request, _MAX_BODY_BYTES))
        except ValueError as error:
            raise QueryRefused(str(error), protocol.BAD_ARGUMENTS) from None
        caller = actor.name
        if kill := _KILL.fullmatch(query.statement):  # How JDBC cancels. Each caller reaches only their own.
            if cancel := running.get((caller, kill[1].decode(errors="replace"))):
                cancel.set()
            return Response(headers=protocol.answer_headers(query, None))
        await access.record_query(actor, query.statement.decode(errors="backslashreplace"))
        async with until_disconnect(request) as running[caller, query.query_id]:
            try:
                async with threads:
                    body, format_name = await run_in_threadpool(
                        run_for_driver, request.app.state.store, query, tables_for(actor)
                    )
            finally:
                running.pop((caller, query.query_id), None)
        return Response(body, headers=protocol.answer_headers(query, format_name), media_type=_media_type(format_name))

    return routes


def _media_type(format_name: str) -> str:
    is_binary = format_name.lower().startswith(("native", "rowbinary", "arrow", "parquet"))
    return "application/octet-stream" if is_binary else "text/plain"


def _failure(error: HTTPException | ThrottlewatchError) -> Response:
    """Drivers try again after a 503, so only what may pass gets one."""
    if isinstance(error, HTTPException):
        code = protocol.AUTHENTICATION_FAILED if error.status_code == 401 else protocol.BAD_ARGUMENTS
        status, headers, body = protocol.failure(code, error.detail)
    elif isinstance(error, QueryRefused | QueryCancelled):
        status, headers, body = protocol.failure(getattr(error, "code", _CANCELLED), str(error))
    else:
        code = _TOO_MANY_QUERIES if isinstance(error, QueryBusy) else _NETWORK_ERROR
        status, (_, headers, body) = 503, protocol.failure(code, str(error))
    return Response(body, status, headers, "text/plain")
