"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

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
