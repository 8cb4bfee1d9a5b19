"""`throttlewatch move-state`"""

from typing import TYPE_CHECKING

import click

from throttlewatch.cli.options import with_settings
from throttlewatch.cli.output import print_table
from throttlewatch.text import printable

if TYPE_CHECKING:
    from throttlewatch.server.settings import Settings


@click.command("move-state")
@with_settings
def move_state(settings: "Settings") -> None:
    """Move the data directory's state to the PostgreSQL database that the `state` setting names.

    Stop `serve` first. Either everything is moved or nothing is.
    """
    from throttlewatch.state.moving import MOVED_FILE, move

    if not settings.state:
        raise click.UsageError("name the database first: set `state`, or THROTTLEWATCH_STATE, to a postgresql:// URL")
    with settings.open_state() as state:
        print_table(["table", "rows"], sorted(move(settings.data, state).items()))
    old = settings.data / MOVED_FILE
    click.echo(printable(f"The state is in {state.place}. Delete {old} once `serve` runs on it."), err=True)
