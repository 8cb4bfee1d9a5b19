"""`login`, `tokens` and `audit`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, get_args

import click

from throttlewatch.cli.options import TIME, with_format, with_settings
from throttlewatch.cli.output import print_json, print_table
from throttlewatch.state.people_records import ROLES, TOKEN_ROLES, AuditAction, Role, local_actor
from throttlewatch.text import printable
from throttlewatch.times import iso

if TYPE_CHECKING:
    from throttlewatch.server.settings import Settings

_ROLE = click.Choice(ROLES, case_sensitive=False)


@click.command()
@click.option("--role", type=_ROLE, default="admin", show_default=True)
@click.option("--page", default="/", help="The page to open, such as /alerts.")
@with_settings
def login(settings: "Settings", role: Role, page: str) -> None:
    """Print a link that logs one browser in, under your user name. It works once, for ten minutes."""
    from throttlewatch.server.invitation import login_link

    with settings.open_existing_state() as state:
        click.echo(login_link(settings, state, role, page))


@click.group()
def tokens() -> None:
    """Create, list and revoke named tokens."""


@tokens.command()
@click.argument("name")
@click.option("--role", type=click.Choice(TOKEN_ROLES, case_sensitive=False), required=True)
@click.option("--service", default="", help="With the role ingest or bouncer, the one service that it is for.")
@click.option("--for", "duration", help="How long it works, such as 90d.  [default: until it is revoked]")
@with_settings
def create(settings: "Settings", name: str, role: Role, service: str, duration: str | None) -> None:
    """Print a new token for the person or script NAME. It cannot be shown again."""
    from throttlewatch.server.people.credentials import create_token

    with settings.open_existing_state() as state, state.writing() as db:
        _, secret = create_token(db, datetime.now(UTC), local_actor(), name, role, duration, service)
    click.echo(secret)


@tokens.command("list")
@click.option("--all", "everything", is_flag=True, help="Include revoked and expired tokens.")
@with_format
@with_settings
def list_(settings: "Settings", everything: bool, form: str) -> None:
    """List the named tokens that work."""
    from throttlewatch.state.tables import tokens

    with settings.open_existing_state() as state, state.reading() as db:
        found = [token for token in tokens.everything(db) if everything or token.works(datetime.now(UTC))]
    if form == "json":
        print_json(found)
        return
    columns = ["name", "role", *["service"] * any(token.service for token in found), "created_by", "created_at"]
    columns += ["last_used_at", "expires_at", *["revoked_at"] * everything]
    print_table(columns, ([_cell(getattr(token, column)) for column in columns] for token in found))


@tokens.command()
@click.argument("name")
@with_settings
def revoke(settings: "Settings", name: str) -> None:
    """Stop a token from working, and end the sessions that it started."""
    from throttlewatch.server.people.credentials import revoke_token

    with settings.open_existing_state() as state, state.writing() as db:
        token = revoke_token(db, datetime.now(UTC), local_actor(), name)
    click.echo(f"The token {token.name} is revoked.")


@click.command()
@click.option("--from", "start", type=TIME, help="[default: the first entry]")
@click.option("--to", "end", type=TIME, help="[default: now]")
@click.option("--actor", default="", help="Only what was done under this name.")
@click.option("--action", "actions", type=click.Choice(get_args(AuditAction)), multiple=True, help="Only this action.")
@click.option("--limit", type=click.IntRange(1, 10**6), default=100, show_default=True)
@with_format
@with_settings
def audit(
    settings: "Settings",
    start: datetime | None,
    end: datetime | None,
    actor: str,
    actions: tuple[str, ...],
    limit: int,
    form: str,
) -> None:
    """Show who did what, newest first."""
    from throttlewatch.state.tables import audit

    with settings.open_existing_state() as state, state.reading() as db:
        found = audit.latest(db, limit + 1, start=start, end=end, actor=actor, actions=actions)
    if form == "json":
        print_json([entry.as_row() for entry in found[:limit]])
    else:
        for entry in found[:limit]:
            click.echo(printable(f"{_cell(entry.at)}  {entry.sentence}"))
    if len(found) > limit:
        click.echo(f"There are older entries; --limit shows more than {limit:,}.", err=True)


def _cell(value: object) -> object:
    return iso(value.replace(microsecond=0)) if isinstance(value, datetime) else value or ""
