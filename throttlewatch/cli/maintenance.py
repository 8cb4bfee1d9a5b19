"""`forget`, `backup` and `restore`."""

import ipaddress
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from throttlewatch import ThrottlewatchError
from throttlewatch.cli.options import record_command, with_settings
from throttlewatch.cli.output import print_table
from throttlewatch.text import printable

if TYPE_CHECKING:
    from throttlewatch.analytics.admin.person import ErasedAddress
    from throttlewatch.analytics.engine.store import EventStore
    from throttlewatch.server.settings import Settings

_ALL_OF_IPV4 = ipaddress.IPv6Network("::ffff:0:0/96")


@click.command()
@click.option("--client", help="A client id, user name or API key fingerprint, as the dashboard shows it.")
@click.option("--ip", help="An address, or an IPv6 prefix as the dashboard shows it.")
@with_settings
def forget(settings: "Settings", client: str | None, ip: str | None) -> None:
    """Erase one client's or one address's rows, for good."""
    from throttlewatch.alerts.erasure import forget_everywhere
    from throttlewatch.analytics.admin.forget import name_as_stored, purge
    from throttlewatch.analytics.admin.person import Name

    if (client is None) == (ip is None) or not (client or ip or "").strip():
        raise click.UsageError("give either --client or --ip")
    address = _address(ip) if ip else None
    with _open_existing(settings) as store, settings.open_state() as state:
        person = address or name_as_stored(store, client or "")
        record_command(state, "forget", f"erased {'an address' if ip else 'a name'}")
        counts = forget_everywhere(store, state, person)
        if not purge(store):
            click.echo("ClickHouse has yet to remove the files that held these rows; it does so by itself.", err=True)
    if isinstance(person, Name) and person.others:
        others = printable(", ".join(sorted(person.others)))
        click.echo(f"Client ids that are written differently are other clients, and stay: {others}", err=True)
    print_table(["erased from", "rows"], counts.items())


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_settings
def backup(settings: "Settings", file: Path) -> None:
    """Copy events, alerts and alert state to a new FILE. `serve` can keep running."""
    from throttlewatch.analytics.admin.backup import backup

    with _open_existing(settings) as store, settings.open_state() as state:
        record_command(state, "export", "made a backup", str(file.absolute()))
        print_table(["table", "rows"], sorted(backup(store, file, state).items()))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_settings
def restore(settings: "Settings", file: Path) -> None:
    """Add a backup's rows to the store, embedded or a server. Rows that it already has are skipped."""
    from throttlewatch.analytics.admin.backup import restore
    from throttlewatch.state.restoring import RestoredState

    outcomes = [RestoredState()]
    with settings.open_store() as store, settings.open_state() as state:
        rows = restore(store, file, settings.retention(), state, outcomes.append)
    print_table(["table", "rows added"], sorted(rows.items()))
    click.echo(f"Alert state is {'restored' if outcomes[-1].is_whole else 'left as it was'}.", err=True)
    for heading, found in {
        "These were ended or revoked after the backup, and stay so:": outcomes[-1].still_ended,
        "These are in force again. End or revoke any that you had since the backup:": outcomes[-1].revived,
    }.items():
        if found:
            click.echo("\n  ".join([heading, *map(printable, found)]), err=True)


def _open_existing(settings: "Settings") -> "EventStore":
    """A mistyped directory must not pass for a store with nothing in it."""
    if not settings.has_store:
        raise ThrottlewatchError(f"there is no store in {settings.data}: name its directory with --data")
    return settings.open_store()


def _address(text: str) -> "ErasedAddress":
    from throttlewatch.analytics.admin.person import SHORTEST_IPV6_PREFIX, ErasedAddress

    text = text.strip()
    with suppress(ValueError):
        if "/" not in text:
            address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
            return ErasedAddress(ipaddress.ip_network(getattr(address, "ipv4_mapped", None) or address))
        prefix = ipaddress.IPv6Network(text)
        if prefix.prefixlen >= SHORTEST_IPV6_PREFIX and not prefix.overlaps(_ALL_OF_IPV4):
            return ErasedAddress(prefix)
    raise click.BadParameter("expected an address such as 203.0.113.7, or an IPv6 prefix", param_hint="--ip")
