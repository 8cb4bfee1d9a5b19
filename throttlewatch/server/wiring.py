"""Wires ingest, alerts and the dashboard into one process."""

import logging
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from fastapi import Depends, FastAPI

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.service import AlertService
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.ingest.service import IngestService
from throttlewatch.server import metrics
from throttlewatch.server.access import Tokens
from throttlewatch.server.app import create_app
from throttlewatch.server.settings import Settings

log = logging.getLogger("throttlewatch")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ThrottlewatchError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "127.0.0.1" if host == "0.0.0.0" else "::1" if host == "::" else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(app: FastAPI, listener: socket.socket, *, proxy_headers: bool = True) -> Iterator[None]:
    """Answer requests on a thread. On leaving, those under way are finished first."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=proxy_headers,
        timeout_graceful_shutdown=20,
    )
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def pipeline(
    store: EventStore, settings: Settings, tokens: Tokens, parts: Collection[str], listener: socket.socket
) -> Iterator[None]:
    """Run the named parts. They stop in reverse order, so no request meets a part that has stopped."""
    if "public_url" not in settings.model_fields_set and "dashboard" in parts:
        settings = settings.model_copy(update={"public_url": url_of(listener)})
    try:
        store.query("SELECT 1")
    except StoreUnavailable as error:
        log.warning("%s; starting anyway, and retrying", error)
    app = create_app(store, AlertApi(store, settings), settings, tokens, pages="dashboard" in parts)
    require = app.state.access.require
    app.include_router(metrics.router(store), dependencies=[Depends(require("viewer"))])
    services: list[IngestService | AlertService] = []
    if "ingest" in parts:
        services.append(ingest := IngestService(store, settings))
        app.include_router(ingest.router, dependencies=[Depends(require("ingest"))])
    if "alerts" in parts:
        services.append(AlertService(store, settings))
    with ExitStack() as running:
        for service in services:
            service.start()
            running.callback(service.stop)
        running.enter_context(serving(app, listener))
        yield
