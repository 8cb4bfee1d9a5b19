"""`forget`, `backup` and `restore`."""

import ipaddress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from throttlewatch import ThrottlewatchError
from throttlewatch.cli.options import with_settings
from throttlewatch.cli.output import print_table

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore
    from throttlewatch.server.settings import Settings


@click.command()
@click.option("--client", help="A client id, user name or API key fingerprint, as the dashboard shows it.")
@click.option("--ip", help="An address, or an IPv6 prefix as the dashboard shows it.")
@with_settings
def forget(settings: "Settings", client: str | None, ip: str | None) -> None:
    """Erase one client's or one address's rows, for good."""
    from throttlewatch.alerts.api import AlertApi
    from throttlewatch.analytics.admin import forget as erasing
    from throttlewatch.events import clip
    from throttlewatch.text import fold

    if (client is None) == (ip is None) or not (client or ip or "").strip():
        raise click.UsageError("give either --client or --ip")
    names, prefixes = _spellings(ip) if ip else ([clip(client or "")], [])
    with _open_existing(settings) as store:
        counts = erasing.forget(store, names, [*prefixes, *(clip(fold(name)) for name in names)])
        alert_api = AlertApi(store, settings)
        counts["alerts"] = sum(alert_api.forget(name) for name in [*names, *prefixes])
        if not erasing.purge(store):
            click.echo("ClickHouse has yet to remove the files that held these rows; it does so by itself.", err=True)
    print_table(["erased from", "rows"], counts.items())


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_settings
def backup(settings: "Settings", file: Path) -> None:
    """Copy events, alerts and alert state to a new FILE. `serve` can keep running."""
    from throttlewatch.analytics.admin.backup import backup

    with _open_existing(settings) as store, settings.open_state() as state:
        print_table(["table", "rows"], sorted(backup(store, file, state).items()))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_settings
def restore(settings: "Settings", file: Path) -> None:
    """Add a backup's rows to the store, embedded or a server. Rows that it already has are skipped."""
    from throttlewatch.analytics.admin.backup import ALERT_STATE, restore

    with settings.open_store() as store, settings.open_state() as state:
        rows = restore(store, file, settings.retention(), state)
    restored_state = rows.pop(ALERT_STATE, 0)
    print_table(["table", "rows added"], sorted(rows.items()))
    click.echo(f"Alert state is {'restored' if restored_state else 'left as it was'}.", err=True)


def _open_existing(settings: "Settings") -> "EventStore":
    """A mistyped directory must not pass for a store with nothing in it."""
    if not settings.has_store:
        raise ThrottlewatchError(f"there is no store in {settings.data}: name its directory with --data")
    return settings.open_store()


def _spellings(text: str) -> tuple[list[str], list[str]]:
    """How events may spell an address, and the IPv6 prefixes under which policies usually count it."""
    text = text.strip()
    try:
        if "/" in text:
            return [str(ipaddress.IPv6Network(text))], []
        address = ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        raise click.BadParameter(
            "expected an address such as 203.0.113.7, or an IPv6 prefix", param_hint="--ip"
        ) from None
    address = getattr(address, "ipv4_mapped", None) or address
    prefixes = [str(ipaddress.ip_network(f"{address}/64", strict=False))] if address.version == 6 else []
    return list({text, str(address)}), prefixes
