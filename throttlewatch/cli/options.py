"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--data` and `--config`, and pass the `Settings` that they give as the first argument."""

    @click.option("--data", type=click.Path(file_okay=False, path_type=Path), help="The data directory.")
    @click.option("--config", type=click.Path(path_type=Path), help="The settings file.  [default: throttlewatch.yaml]")
    @functools.wraps(command)
    def wrapper(data: Path | None, config: Path | None, **options: Any) -> None:
        from throttlewatch.cli.settings import load_settings

        command(load_settings(config, data), **options)

    return wrapper
