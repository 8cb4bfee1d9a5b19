"""`throttlewatch gate`"""

import ipaddress
import logging
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import click

from throttlewatch.gate import PROXIES, TOKEN_VARIABLE

_PORT = click.IntRange(1, 65_535)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help=f"Any but loopback needs {TOKEN_VARIABLE}.")
@click.option("--port", type=_PORT, default=8431, show_default=True)
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True)
@click.option("--api-only", is_flag=True, help="Answer no proxy, and so accept every kind of policy.")
@click.option(
    "--print",
    "proxy",
    type=click.Choice(PROXIES, case_sensitive=False),
    help="Print this proxy's configuration for a gate at --host and --port, and exit.",
)
@click.option(
    "--fallback-port",
    type=_PORT,
    default=18_431,
    show_default=True,
    help="With --print: a loopback port that Caddy or Traefik opens, to admit requests while the gate is down.",
)
def gate(file: Path, host: str, port: int, workers: int, api_only: bool, proxy: str | None, fallback_port: int) -> None:
    """Apply a policy file for proxies, and for applications that call it as JSON, until SIGINT or SIGTERM."""
    from throttlewatch.config.file_watch import FileWatch
    from throttlewatch.gate.policy_file import load_for_calls, load_for_proxies
    from throttlewatch.gate.printing import configuration
    from throttlewatch.gate.service import Gate
    from throttlewatch.gate.workers import BACKLOG, supervise
    from throttlewatch.limiter import Limiter

    token, load = _token(host), load_for_calls if api_only and not proxy else load_for_proxies
    watch, config = FileWatch(file), load(file)
    if proxy:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return click.echo(configuration(proxy, config, host, port, token, fallback_port))
    if workers > 1 and config.store == "memory":
        raise click.ClickException("with `store: memory` each worker would count by itself; leave `store` out")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise click.ClickException(
            f"cannot listen on {host}:{port}: {cause}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    limiter = Limiter(config, origin=file)
    limiter.runtime.load, limiter.runtime.is_gate = load, True
    limiter.runtime.watch(watch)
    click.echo(f"The gate of {config.service} is listening on {host}:{port}", err=True)
    if not config.events:
        click.echo("The policy file has no `events`, so nothing is reported, and no alert says if it stops.", err=True)
    return supervise(limiter, Gate(limiter, token, api_only), listener, workers)


def _token(host: str) -> str:
    token, is_loopback = os.environ.get(TOKEN_VARIABLE, "").strip(), host == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(host).is_loopback
    if not re.fullmatch(r"[\w.~+/=-]{16,}", token, re.ASCII) and (token or not is_loopback):
        need = "must be" if token else f"is needed on {host}, where others can reach the gate. It is"
        raise click.ClickException(
            f"{TOKEN_VARIABLE} {need} 16 or more letters, digits or ._~+/=-, as from `openssl rand -hex 32`"
        )
    return token
