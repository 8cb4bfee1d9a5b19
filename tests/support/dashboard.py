"""The dashboard's application, with a scheduler beside it."""

import copy
import re
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

from fastapi.testclient import TestClient

from tests.support.events import NOON
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.service import AlertService
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.settings import Settings

OWN_RULES = """\
rules:
  quick: {kind: count, group_by: [client], above: 200, window: 1h, where: {policy: login}, exclude: {client: friend}}
  slow: {extends: quick, above: 250}
"""


def _remember_answers(store):
    """A test's pages ask the same questions of the same rows many times. The engine answers each once."""
    answers = {}

    def remembering(read):
        def ask(sql, *arguments, **options):
            if re.search(r"\bnow|\btoday|system\.", sql):
                return read(sql, *arguments, **options)
            known, question = answers.setdefault("rows", {}), (read, sql, repr((arguments, options)))
            if question not in known:
                known[question] = read(sql, *arguments, **options)
            return copy.deepcopy(known[question])

        return ask

    def forgetting(write):
        def change(*arguments, **options):
            try:
                return write(*arguments, **options)
            finally:
                answers.clear()  # A read that is under way keeps the old table, and fills only that.

        return change

    for name in ("query", "records"):
        setattr(store, name, remembering(getattr(store, name)))
    for name in ("insert", "insert_arrow", "command", "long_command"):
        setattr(store, name, forgetting(getattr(store, name)))


@contextmanager
def dashboard(store, **site_settings):
    """The dashboard on an empty store, with a clock (`now`) that stands at ten past noon."""
    site = SimpleNamespace(now=(NOON + timedelta(minutes=10)).timestamp(), store=store)
    _remember_answers(store)
    site.tokens = Tokens("ingest-token", "viewer-token", "admin-token")
    settings = Settings(never_block=["198.51.100.128/25"], **site_settings)

    def clock():
        return site.now

    site.alert_api = AlertApi(store, settings, clock)
    site.app = create_dashboard_app(store, site.alert_api, settings, site.tokens, clock=clock)
    service = AlertService(store, settings, clock)
    service.campaign()
    site.evaluate, site.deliver, site.settings, site.clock = service.evaluate, service.deliver, settings, clock
    site.write = lambda events, origin="live": EventWriter(store).write_events(list(events), origin)
    site.anonymous = TestClient(site.app, follow_redirects=False)
    site.viewer = TestClient(site.app, headers={"Authorization": "Bearer viewer-token"})
    site.admin = TestClient(site.app, headers={"Authorization": "Bearer admin-token"})
    site.panel = lambda name, /, **query: site.viewer.get(f"/api/panels/{name}", params=query).raise_for_status().json()
    site.html = lambda name, /, **query: site.viewer.get(f"/panels/{name}", params=query).raise_for_status().text
    yield site
    service.stop()
    site.alert_api.state.close()
