"""Where an import's events go: into the store, or to a server or Kafka."""

import time
from collections.abc import Sequence
from typing import Protocol

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Event, Origin
from throttlewatch.events.delivery import open_sink
from throttlewatch.events.delivery.transports import transport_for

TIMEOUT_SECONDS = 5


class DestinationUnavailable(ThrottlewatchError):
    """Nothing is lost, and the same events may be offered again."""


class Destination(Protocol):
    name: str
    """Empty for the store, the only destination from which rows can be taken back."""

    def write(self, events: Sequence[Event], origin: Origin) -> None:
        """Take events of one source. They are durable when this returns."""

    def settle(self) -> None:
        """Wait until all that was written has arrived, or raise `DestinationUnavailable`."""

    def close(self) -> None: ...


class StoreDestination:
    name = ""

    def __init__(self, store: EventStore) -> None:
        self._writer = EventWriter(store)

    def write(self, events: Sequence[Event], origin: Origin) -> None:
        self._writer.write_events(events, origin)

    def settle(self) -> None:
        pass

    def close(self) -> None:
        pass


class RemoteDestination:
    """The spool holds at most one write, so it drops nothing: during an outage, the log is the queue."""

    def __init__(self, url: str, service: str = "") -> None:
        try:
            self.name = transport_for(url).name
            self._sink = open_sink(url, service)
        except ValueError as error:
            raise ThrottlewatchError(f"--to: {error}") from None

    def write(self, events: Sequence[Event], origin: Origin) -> None:
        """The source's name carries the origin."""
        dropped = self._sink.dropped()
        self._sink.send(events)
        if self._sink.dropped() != dropped:
            raise DestinationUnavailable("the spool is full; make room, or raise THROTTLEWATCH_SPOOL_MEGABYTES")
        if not self._sink.sync():
            self.settle()

    def settle(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self._sink.wait_delivered(60):
            if time.monotonic() >= deadline:
                raise DestinationUnavailable(f"{self.name} is not taking events; nothing is lost")
            time.sleep(0.5)

    def close(self) -> None:
        self._sink.close()
