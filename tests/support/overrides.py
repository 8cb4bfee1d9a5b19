"""The server's side of overrides on loopback, on a test's clock."""

from contextlib import ExitStack

from tests.support.services import free_port
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.requests import OverrideRequest
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.server import override_feed
from throttlewatch.server.app import create_app
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.wiring import listen, serving
from throttlewatch.state.people_records import Actor

RESPONDER = Actor("on-call", "responder", "token")
TOKENS = Tokens("ingest-token", "viewer-token", "admin-token")


class _Unavailable:
    """Overrides work while ClickHouse does not."""

    def __getattr__(self, name):
        raise StoreUnavailable("ClickHouse is unavailable")


class FeedServer(ExitStack):
    """`close` stops it, and `start` brings it back on the same port."""

    def __init__(self, state, clock, events=None, **settings):
        super().__init__()
        self.state, self._clock, self._port = state, clock, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.api = OverrideApi(state, events or _Unavailable(), OverrideSettings(**settings), clock)

    def start(self):
        app = create_app(Sessions(self.state, TOKENS, None, self._clock), self._clock)
        app.include_router(override_feed.router(self.state, app.state.access, self._clock))
        self.enter_context(serving(app, self.enter_context(listen("127.0.0.1", self._port))))
        return self

    def create(self, action, duration="1h", **fields):
        [saved] = self.api.create([OverrideRequest(action, "a test", duration=duration, **fields)], RESPONDER)
        return saved.override

    def end(self, override):
        self.api.end(override.id, RESPONDER)
