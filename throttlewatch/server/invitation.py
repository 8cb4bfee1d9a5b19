"""The link that logs in whoever runs the server. A terminal or a command gives it, and never a log."""

import sys
from contextlib import suppress
from datetime import UTC, datetime

from throttlewatch.server.people.credentials import LINK_MINUTES, create_link, login_url
from throttlewatch.server.settings import Settings
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.people_records import Role, local_actor

_ADDRESS_FILE = "dashboard.url"


def dashboard_url(settings: Settings) -> str:
    """`public_url` if that is set, and else where the dashboard last listened."""
    if "public_url" not in settings.model_fields_set:
        with suppress(FileNotFoundError):
            return (settings.data / _ADDRESS_FILE).read_text()
    return settings.public_url


def login_link(settings: Settings, state: StateDatabase, role: Role = "admin", page: str = "/") -> str:
    with state.writing() as db:
        return login_url(dashboard_url(settings), create_link(db, datetime.now(UTC), local_actor().name, role), page)


def invite(settings: Settings, url: str, command: str, page: str = "/") -> str:
    """What a server that listens at `url` says on standard error. `command` prints a link for it."""
    with suppress(OSError, StateUnavailable), settings.open_state() as state:
        (settings.data / _ADDRESS_FILE).write_text(url)
        state.migrate()
        if sys.stderr.isatty():
            link = login_link(settings, state, page=page)
            return f"Log in: {link}\n  It works once, for {LINK_MINUTES} minutes. For another, run: {command}"
    return f"Log in with the link that this prints: {command}"
