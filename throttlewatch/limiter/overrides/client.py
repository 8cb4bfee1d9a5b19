"""Asks the server for its overrides, and keeps a copy on disk for a start while the server is unavailable."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.events.delivery.transports import ServerConnection
from throttlewatch.events.overrides import FEED_PATH, Feed, FeedReport
from throttlewatch.limiter import lifecycle

_TIMEOUT_SECONDS, _LAST_TIMEOUT_SECONDS = 10, 1
_CONNECT_SECONDS = 3  # Nothing can interrupt this wait, and it holds up a shutdown.
_decode = msgspec.json.Decoder(Feed).decode


class FeedClient:
    """`fetch` and `report` raise `OSError`, or whatever else a broken answer brings about."""

    def __init__(self, url: str, service: str) -> None:
        self._service = service
        self.server = ServerConnection(url, _TIMEOUT_SECONDS, _CONNECT_SECONDS)
        self.name = self.server.base_url
        digest = hashlib.sha256(f"{self.name} {service}".encode()).hexdigest()[:16]
        self._copy = spool_root() / f"overrides-{digest}"

    def fetch(self, cursor: str) -> Feed:
        return _decode(self.server.ask("GET", f"{FEED_PATH}?{urlencode({'service': self._service, 'after': cursor})}"))

    def report(self, report: FeedReport) -> None:
        self.server.ask("POST", FEED_PATH, msgspec.json.encode(report), {"Content-Type": "application/json"})

    def load(self, unless_at: str) -> Feed | None:
        """The copy's first line is its cursor, and the rest is the whole feed."""
        with suppress(OSError, ValueError), self._copy.open("rb") as file:
            if file.readline().decode().strip() != unless_at:
                return _decode(file.read())
        return None

    def save(self, feed: Feed, *, even_if_current: bool) -> None:
        """A host's workers share the copy, and the first to hear of a change writes it."""
        with suppress(OSError), self._copy.open("rb") as file:
            if file.readline().strip() == feed.cursor.encode() and not even_if_current:
                return
        self._copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._copy.parent) as scratch:
            new = Path(scratch, "copy")
            with open(new, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(b"%b\n%b" % (feed.cursor.encode(), msgspec.json.encode(feed)))
                file.flush()
                os.fsync(file.fileno())
            new.replace(self._copy)

    def resume(self, *, in_a_hurry: bool = False) -> None:
        """After the server's `interrupt`."""
        self.server.close()
        self.server.renew(_LAST_TIMEOUT_SECONDS if in_a_hurry else _TIMEOUT_SECONDS)

    def after_fork(self) -> None:
        lifecycle.abandon(self.server.connection)
        self.server.renew(_TIMEOUT_SECONDS)
