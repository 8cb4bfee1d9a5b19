"""The settings file, overridden by `THROTTLEWATCH_<KEY>` variables."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import click
from pydantic import AfterValidator, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from throttlewatch import ThrottlewatchError
from throttlewatch.config.fields import SecretUrl, as_list
from throttlewatch.config.yaml_file import ConfigError, YamlFile, read_yaml
from throttlewatch.health.settings import HealthSettings
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.reports.settings import ReportSettings
from throttlewatch.server.people.settings import PeopleSettings
from throttlewatch.text import printable

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore
    from throttlewatch.state.database import StateDatabase

DEFAULT_FILE = Path("throttlewatch.yaml")


class Settings(IngestSettings, HealthSettings, ReportSettings, PeopleSettings, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="THROTTLEWATCH_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid"
    )

    data: Path = Path("throttlewatch-data")
    clickhouse: SecretUrl | None = None
    geoip: Annotated[list[Path] | Path, AfterValidator(as_list)] = []

    @field_validator("public_url")
    @classmethod
    def _is_at_the_root(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError(
                "the dashboard runs only at the root of a host name, such as https://throttlewatch.example"
            )
        return url

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        **_others: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    def open_store(self) -> "EventStore":
        from throttlewatch.analytics.engine.store import EventStore

        if not self.clickhouse:
            return EventStore(self.data, geoip_files=as_list(self.geoip))
        return EventStore(
            self.data, self.clickhouse.get_secret_value(), as_list(self.geoip), shared_locks=self.open_shared_locks()
        )

    def open_state(self) -> "StateDatabase":
        return self.open_state_in(self.data)

    @property
    def has_store(self) -> bool:
        return bool(self.clickhouse) or (self.data / "clickhouse").is_dir()

    @property
    def has_state(self) -> bool:
        from throttlewatch.state.database import SQLITE_FILE

        return bool(self.state) or (self.data / SQLITE_FILE).exists()

    def open_existing_state(self) -> "StateDatabase":
        """A token or an override that was made in a mistyped directory would work nowhere."""
        if not self.has_state:
            raise ThrottlewatchError(f"`serve` has not run in {self.data}: name its directory with --data")
        return self.open_state()

    @contextmanager
    def read_store(self) -> Iterator["EventStore"]:
        """Creates nothing, so that a mistyped directory does not pass for a store with nothing in it."""
        with ExitStack() as stack:
            settings = self
            if not self.has_store:
                warning = f"Warning: there is no store in {self.data}, so no events. Name its directory with --data."
                click.echo(printable(warning), err=True)
                settings = self.model_copy(update={"data": Path(stack.enter_context(TemporaryDirectory()))})
            yield stack.enter_context(settings.open_store())


def load_settings(config: Path | None = None, data: Path | None = None) -> Settings:
    """Relative paths in the file are relative to the file."""
    config = config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    file = read_yaml(config) if config else YamlFile("the environment", {}, {})
    values = {key: value for key, value in file.data.items() if value is not None}
    for key in file.data.keys() - Settings.model_fields:  # Left to pydantic, `_env_file` would be an instruction.
        raise ConfigError(f"{file.place([key])}: unknown key; the keys are {', '.join(sorted(Settings.model_fields))}")
    for name, field in Settings.model_fields.items():
        if config and name in values and field.annotation in (Path, Path | None, list[Path] | Path):
            try:
                values[name] = _relative_to(config.parent, values[name])
            except (RuntimeError, ValueError) as error:
                raise ConfigError(f"{file.place([name])}: not a path: {error}") from None
    try:
        settings = Settings(**values)
    except ValidationError as error:
        names = accumulate(map(str, error.errors()[0]["loc"]), "{}__{}".format)
        variable = next(filter(os.environ.get, (f"THROTTLEWATCH_{name}".upper() for name in names)), None)
        source = YamlFile(variable, {}, {}) if variable else file
        raise source.explain(error) from None
    except SettingsError as error:
        raise ConfigError(f"the environment: {error}; lists and mappings are written as JSON") from None
    return settings.model_copy(update={"data": data}) if data else settings


def _relative_to(directory: Path, value: object) -> object:
    """A path, or each of a list. Anything else is left for validation to refuse."""
    if isinstance(value, list):
        return [_relative_to(directory, item) for item in value]
    if isinstance(value, str):
        (value := directory / Path(value).expanduser()).resolve()
    return value
