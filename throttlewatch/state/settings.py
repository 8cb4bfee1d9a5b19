"""This part's key in the settings file. Imports no server package, so that any install can check a file."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, SecretStr, field_validator

from throttlewatch.state.extra import postgres_server

if TYPE_CHECKING:
    from throttlewatch.state.database import StateDatabase
    from throttlewatch.state.locks import SharedLocks


class StateSettings(BaseModel):
    state: SecretStr | None = None

    @field_validator("state")
    @classmethod
    def _is_postgresql_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError(
                "expected postgresql://user:password@host/database; leave it out for SQLite in the data directory"
            )
        return url

    def open_state_in(self, data: Path) -> "StateDatabase":
        """The database that `state` names, or else the SQLite file in the directory `data`."""
        from throttlewatch.state.database import SQLITE_FILE, PostgresState, SqliteState

        return PostgresState(self.state.get_secret_value()) if self.state else SqliteState(data / SQLITE_FILE)

    def open_shared_locks(self) -> "SharedLocks | None":
        if not self.state:
            return None
        server = postgres_server(self.state.get_secret_value())
        from throttlewatch.state.locks import SharedLocks

        return SharedLocks(server)
