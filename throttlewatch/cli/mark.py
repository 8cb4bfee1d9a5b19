"""`throttlewatch mark`."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from throttlewatch.cli.options import TIME, record_command, service_name, with_settings
from throttlewatch.times import iso

if TYPE_CHECKING:
    from throttlewatch.server.settings import Settings


@click.command()
@click.argument("text", nargs=-1, required=True)
@click.option("--service", callback=service_name, help="Only on this service's charts.  [default: on all]")
@click.option("--at", type=TIME, default="now", help="When it happened, such as 10m or 2027-01-31T10:00:00Z.")
@with_settings
def mark(settings: "Settings", text: tuple[str, ...], service: str | None, at: datetime) -> None:
    """Note a deploy or any other change, for charts and the table `changes`."""
    from throttlewatch.analytics.writing.changes import add_mark

    with settings.open_existing_state() as state, settings.open_store() as store:
        made = add_mark(store, " ".join(text), at, service or "")
        record_command(state, "mark", "marked a change", made.text)
    click.echo(f"Marked at {iso(at.replace(microsecond=0))}.", err=True)
