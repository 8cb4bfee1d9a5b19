"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from throttlewatch.state.database import StateDatabase
    from throttlewatch.state.people_records import AuditAction

_EARLIEST_YEAR = 1900  # That ClickHouse can hold.
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class _Time(click.ParamType[datetime]):
    """ISO 8601 (UTC unless it names an offset), `now`, or a time ago such as `24h`."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        text = str(value).strip().lower()
        try:
            if ago := re.fullmatch(r"now|(?:now)?-?(\d+) ?([smhdw])(?: ago)?", text):
                return datetime.now(UTC) - timedelta(**({_UNITS[ago[2]]: int(ago[1])} if ago[1] else {}))
            time = datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip().replace("/", "-"))
            if time.year < _EARLIEST_YEAR:
                raise ValueError
            return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
        except (ValueError, OverflowError):
            self.fail(f"{value!r} is not a time; write 2027-01-31, 2027-01-31T10:00:00Z, or 24h for a day ago")


TIME = _Time()
with_format = click.option(
    "--format", "form", type=click.Choice(["table", "json"], case_sensitive=False), default="table", show_default=True
)


def service_name(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    """The callback of a `--service` option."""
    if name is not None and not (0 < len(name) <= 256 and name.isprintable()):
        raise click.BadParameter("expected a name of 1 to 256 printable characters")
    return name


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--data` and `--config`, and pass the `Settings` that they give as the first argument."""

    @click.option("--data", type=click.Path(file_okay=False, path_type=Path), help="The data directory.")
    @click.option("--config", type=click.Path(path_type=Path), help="The settings file.  [default: throttlewatch.yaml]")
    @functools.wraps(command)
    def wrapper(data: Path | None, config: Path | None, **options: Any) -> None:
        from throttlewatch.server.settings import load_settings

        command(load_settings(config, data), **options)

    return wrapper


def record_command(
    state: "StateDatabase", action: "AuditAction", summary: str, detail: str = "", alert: str = ""
) -> None:
    """Add to the audit what whoever runs this command is about to do.

    They could open the databases themselves, so a state that is unavailable or full stops no backup and no query.
    """
    from throttlewatch.state import StateUnavailable
    from throttlewatch.state.people_records import AuditEntry, local_actor
    from throttlewatch.state.tables import audit

    try:
        with state.writing() as db:
            audit.add(db, AuditEntry(datetime.now(UTC), local_actor(), action, summary, alert=alert, detail=detail))
    except StateUnavailable as error:
        click.echo(f"Warning: this is not recorded in the audit: {error}", err=True)
