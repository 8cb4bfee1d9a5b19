"""Runs the demo. It reads no settings, so it cannot touch a real store, broker or receiver."""

import http.client
import os
import shlex
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
from pydantic import SecretStr

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.demo import visitors
from throttlewatch.demo.shop import PASSWORD, create_pager, create_shop
from throttlewatch.limiter import Limiter, Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.policies.schema import load_config
from throttlewatch.notify.settings import Receiver
from throttlewatch.replay.storing import replay_sink
from throttlewatch.server import PARTS
from throttlewatch.server.invitation import invite
from throttlewatch.server.log_format import configure_logging
from throttlewatch.server.people.tokens import load_tokens
from throttlewatch.server.settings import Settings
from throttlewatch.server.signals import stop_on_signal
from throttlewatch.server.wiring import listen, pipeline, serving, url_of

POLICY_FILE = Path(__file__).with_name("limits.yaml")
HEAD_START_SECONDS = 8 * 60
"""The rate alert needs five whole minutes, so the shop's clock starts this far back and catches up at once."""
LOWERED_AFTER_SECONDS, _LOWERED = 60, ("60/minute   # the demo lowers this one", "8/minute")


class _ShopClock:
    def __init__(self, start: float) -> None:
        self.catching_up_at: float | None = start

    def __call__(self) -> float:
        return self.catching_up_at or time.time()


def everything(port: int) -> None:
    stop = stop_on_signal()
    for name in [name for name in os.environ if name.upper().startswith("THROTTLEWATCH_")]:
        del os.environ[name]
    with (
        listen("127.0.0.1", port) as listener,
        listen("127.0.0.1", 0) as pager,
        serving(create_pager(lambda page: click.echo(page, err=True)), pager),
        tempfile.TemporaryDirectory(prefix="throttlewatch-demo-") as directory,
        EventStore(Path(directory)) as store,
    ):
        url, tokens, start = url_of(listener), load_tokens(store.data), time.time() - HEAD_START_SECONDS
        click.echo("Simulating a day of history ...", err=True)
        _simulate_day(store, start)
        os.environ["THROTTLEWATCH_LIMITS__EVENTS"] = url
        os.environ["THROTTLEWATCH_INGEST_TOKEN"] = tokens.ingest
        os.environ["THROTTLEWATCH_SPOOL_DIR"] = str(store.data / "spool")

        receivers = {"terminal": Receiver(apprise=SecretStr(url_of(pager).replace("http", "json")))}
        settings, page = Settings(data=store.data, public_url=url, receivers=receivers), "/?range=24h"
        login = shlex.join(["throttlewatch", "login", "--config", os.devnull, "--data", directory, "--page", page])

        def announce() -> None:
            click.echo(f"The shop is in trouble. Watch it at {url}, and stop with Ctrl-C.", err=True)
            click.echo(f"Its policy file, which you may edit, is {store.data / POLICY_FILE.name}", err=True)
            click.echo(invite(settings, url, login, page), err=True)
            click.echo("Whoever is on call gets these pages:", err=True)

        with pipeline(store, settings, tokens, PARTS, listener):
            _run_shop(0, store.data, start, stop, announce)


def shop_alone(port: int) -> None:
    configure_logging()
    with tempfile.TemporaryDirectory(prefix="throttlewatch-demo-") as directory:
        announce = partial(click.echo, "The shop is under attack.", err=True)
        _run_shop(port, Path(directory), time.time(), stop_on_signal(), announce)


def _simulate_day(store: EventStore, end: float) -> None:
    """Stored with the origin `replay`, which the dashboard labels as simulated and which pages nobody."""
    clock, config = _ShopClock(0), load_config(POLICY_FILE)
    with (
        replay_sink(store) as sink,
        SimulatedLimiter(config, clock=clock, sink=sink, source="simulated-day") as limiter,
    ):
        for clock.catching_up_at, request, knows_password in visitors.past_day(end):
            _decide(limiter, request, knows_password)


def _decide(limiter: Limiter | SimulatedLimiter, request: Request, knows_password: bool) -> None:
    """As the shop would, with no HTTP in between."""
    if (decision := limiter.check(request)) and knows_password:
        decision.refund()


def _run_shop(
    port: int, directory: Path, start: float, stop: threading.Event, on_caught_up: Callable[[], None]
) -> None:
    clock, policies, is_lowered = _ShopClock(start), directory / POLICY_FILE.name, False
    policies.write_text(POLICY_FILE.read_text())
    with listen("127.0.0.1", port) as listener, Limiter.from_file(policies, clock=clock) as limiter:
        connection = http.client.HTTPConnection(*listener.getsockname())
        with serving(create_shop(limiter), listener, proxy_headers=False):
            for moment, request, knows_password in visitors.under_attack(start):
                wait = moment - time.time()
                if clock.catching_up_at:
                    clock.catching_up_at = moment if wait < 0 else None
                    if wait >= 0:
                        on_caught_up()
                if stop.wait(max(0, wait)):
                    break
                if not is_lowered and (is_lowered := moment > start + LOWERED_AFTER_SECONDS):
                    policies.write_text(policies.read_text().replace(*_LOWERED))
                    limiter.reload()
                if clock.catching_up_at:
                    _decide(limiter, request, knows_password)
                else:
                    _send(connection, request, PASSWORD if knows_password else None)


def _send(connection: http.client.HTTPConnection, request: Request, password: str | None) -> None:
    headers = {
        "X-Forwarded-For": request.ip,
        "User-Agent": request.user_agent,
        "X-User": request.user,
        "X-Client": request.client,
        "X-Plan": request.plan,
        "X-Account": request.target,
        "X-Password": password,
    }
    try:
        connection.request(request.method, request.path, headers={k: v for k, v in headers.items() if v})
        connection.getresponse().read()
    except ConnectionError:  # The shop closes a connection that has been idle, as over a laptop's sleep.
        connection.close()
