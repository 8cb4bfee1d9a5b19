"""`throttlewatch serve`"""

import shlex
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from throttlewatch.cli.options import with_settings
from throttlewatch.server import PARTS

if TYPE_CHECKING:
    from throttlewatch.server.people.tokens import Tokens
    from throttlewatch.server.settings import Settings

_LONGEST_STOP_SECONDS = 50
"""A statement to a ClickHouse that hangs would be awaited for minutes. Ending without it loses nothing."""


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8429, show_default=True)
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run just this part. The tokens must be set.")
@with_settings
def serve(settings: "Settings", host: str, port: int, only: tuple[str, ...]) -> None:
    """Run ingest, alerts and the dashboard, until SIGINT or SIGTERM."""
    from throttlewatch.server.log_format import configure_logging, secrets_in
    from throttlewatch.server.people.tokens import load_tokens
    from throttlewatch.server.signals import exit_after, stop_on_signal
    from throttlewatch.server.wiring import listen, pipeline, url_of
    from throttlewatch.state.moving import require_moved

    stop = stop_on_signal()
    tokens = load_tokens(settings.data, must_be_set=bool(only))
    configure_logging(secrets=[tokens.ingest, tokens.viewer, tokens.admin, *secrets_in(settings)])
    parts = only or PARTS
    with settings.open_state() as state:
        require_moved(settings.data, state)
    with ExitStack() as stopped, listen(host, port) as listener, settings.open_store() as store:
        url = url_of(listener)
        with pipeline(store, settings, tokens, parts, listener):
            click.echo(_greeting(settings, url, tokens, parts), err=True)
            while not stop.wait(1):  # Python would never handle a signal that came just as an endless wait began.
                pass
            stopped.callback(exit_after(_LONGEST_STOP_SECONDS).cancel)


def _greeting(settings: "Settings", url: str, tokens: "Tokens", parts: tuple[str, ...]) -> str:
    """It holds no token, since it is often kept in a log."""
    from throttlewatch.server.invitation import invite

    lines = [f"Throttlewatch is running {', '.join(parts)} at {url}"]
    if "dashboard" in parts:
        given = click.get_current_context().params
        options = [part for name in ("config", "data") if given[name] for part in (f"--{name}", str(given[name]))]
        lines.append(invite(settings, url, shlex.join(["throttlewatch", "login", *options])))
    if "ingest" in parts:
        lines.append(f"To send events, put `events: {url}` in the application's policy file, and start it with")
        file = tokens.files.get("ingest")
        value = f'"$(cat {shlex.quote(str(file.resolve()))})"' if file else "<the same value as here>"
        lines.append(f"  export THROTTLEWATCH_INGEST_TOKEN={value}")
    return "\n".join(lines)
