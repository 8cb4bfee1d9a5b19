"""Wires ingest, alerts and the dashboard into one process, which imports only the parts that it runs."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Protocol

import uvicorn
from fastapi import Depends, FastAPI

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.analytics.engine.grants import missing_grants
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.writing.maintenance import drop_expired_parts
from throttlewatch.health.disks import spending_reserve
from throttlewatch.health.monitor import Monitor, Prober
from throttlewatch.health.readiness import Readiness
from throttlewatch.jobs import Jobs
from throttlewatch.server import bouncers, marks, metrics, override_feed, readyz
from throttlewatch.server.app import create_app
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.settings import Settings

_AUDIT_COPY_SECONDS, _LIFT_SECONDS = 2, 300

log = logging.getLogger("throttlewatch")


class Service(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...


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
        ws="none",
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
    store: EventStore,
    settings: Settings,
    tokens: Tokens,
    parts: Collection[str],
    listener: socket.socket,
    clock: Callable[[], float] = time.time,
    new_jobs: Callable[[], Jobs] = Jobs,
) -> Iterator[None]:
    """Run the named parts. They stop in reverse order, so no request meets a part that has stopped."""
    url = url_of(listener)
    if "public_url" not in settings.model_fields_set and "dashboard" in parts:
        settings = settings.model_copy(update={"public_url": url})
    if "dashboard" in parts and "ingest" not in parts and not settings.has_store:
        raise ThrottlewatchError(
            f"there is no store in {settings.data}, so the dashboard would stay empty: "
            "set `clickhouse` to the server that ingest writes to, or name ingest's directory with --data"
        )
    try:
        with nullcontext(False) if store.url else spending_reserve(store.data) as is_full:
            store.query("SELECT 1")
            if is_full and "ingest" in parts:
                drop_expired_parts(store, settings.retention())
        for grant in missing_grants(store):
            log.error("the ClickHouse account lacks a privilege: GRANT %s TO it", grant)
    except StoreUnavailable as error:
        log.warning("%s; starting anyway, and retrying", error)
    alert_api = None
    if {"alerts", "dashboard"} & set(parts):
        from throttlewatch.alerts.api import AlertApi

        alert_api = AlertApi(store, settings, clock)
    if alert_api and "dashboard" in parts:
        from throttlewatch.server.dashboard_app import create_dashboard_app

        app = create_dashboard_app(store, alert_api, settings, tokens, clock=clock)
    else:
        app = create_app(
            Sessions(alert_api.state if alert_api else settings.open_state_in(store.data), tokens, None, clock), clock
        )
    require, page_count = app.state.access.require, len(app.router.routes)
    services: list[Service] = []
    if alert_api:
        services.append(jobs := new_jobs())
        jobs.add("copying the audit to ClickHouse", partial(copy_audit, alert_api.state, store), _AUDIT_COPY_SECONDS)
    if alert_api and settings.never_block:
        from throttlewatch.overrides.api import OverrideApi

        lift = OverrideApi(alert_api.state, store, settings, clock).lift_allowlisted
        jobs.add("lifting allowlisted blocks", lift, _LIFT_SECONDS, retry_seconds=_AUDIT_COPY_SECONDS)
    probers: dict[str, Prober] = {}
    if "ingest" in parts:
        from throttlewatch.ingest.service import IngestService

        services.append(ingest := IngestService(store, settings, new_jobs()))
        app.include_router(
            ingest.router, dependencies=[Depends(ingest.refused_posts.watch), Depends(require("ingest"))]
        )
        probers = ingest.probers(url, tokens.ingest)
    name = f"{socket.gethostname()}:{listener.getsockname()[1]}"
    monitor = Monitor(store, name, parts, probers, settings.probe_every, clock, new_jobs())
    app.state.readiness = Readiness(monitor)
    if alert_api and "alerts" in parts:
        from throttlewatch.alerts.service import AlertService
        from throttlewatch.reports.runs import ReportRunner

        services.append(scheduler := AlertService(store, settings, clock, monitor, new_jobs()))
        reports = ReportRunner(store, settings, alert_api, lambda: monitor.sees_everything, clock)
        scheduler.add_leader_job("the reports", reports.run_due, reports.every_seconds)
        app.state.readiness = Readiness(monitor, scheduler.faults)
    app.include_router(override_feed.router(app.state.access.sessions.state, app.state.access, clock))
    app.include_router(marks.router(store, app.state.access, clock))
    app.include_router(bouncers.router(app.state.access.sessions.state, app.state.access))
    app.include_router(readyz.router(app.state.readiness))
    app.include_router(metrics.router(store, app.state.readiness, alert_api), dependencies=[Depends(require("viewer"))])
    # Routes are tried in order, and each is prepared when it is first tried. Posts and probes need not wait for pages'.
    app.router.routes[:] = app.router.routes[page_count:] + app.router.routes[:page_count]
    with ExitStack() as running:
        for service in services:
            service.start()
            running.callback(service.stop)
        running.enter_context(serving(app, listener))
        monitor.start()
        running.callback(monitor.stop)
        running.callback(store.stopping.set)
        yield
