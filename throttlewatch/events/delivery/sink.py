"""Writes events to the spool at once, and delivers them from there on a thread of its own."""

import hashlib
import io
import logging
import os
import random
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from throttlewatch.events import Attempt, Event, Heartbeat, Rejection, encode_lines
from throttlewatch.events.delivery.spool import OTHERS_SUFFIX, REJECTIONS_SUFFIX, Spool, count_events
from throttlewatch.events.delivery.transports import HttpTransport, Transport, transport_for
from throttlewatch.text import counted

log = logging.getLogger("throttlewatch.limiter.delivery")

DEFAULT_SPOOL_MEGABYTES = 256
_DETAILS = {Rejection, Attempt}  # What a full spool drops first.
_FRAME_BYTES = 2**20
_GATHER_SECONDS = 0.05
_HEARTBEAT_BYTES = 512
_LONGEST_PAUSE_SECONDS = 2.0


class SpoolingSink:
    """An `events.Sink` for one process. `send` never waits for the destination, and never raises because of it."""

    def __init__(self, transport: Transport, spool: Spool) -> None:
        self._transport, self._spool = transport, spool
        self._news = threading.Event()
        self._hurry = threading.Event()
        self._closing = threading.Event()
        self._failures = 0
        self._complaint = ""
        self._thread = threading.Thread(target=self._run, name="throttlewatch-delivery", daemon=True)
        self._thread.start()

    def send(self, events: Sequence[Event]) -> None:
        """Take events of one source. Heartbeats go last, and gain this call's drops and all dropped attempts."""
        if not events:
            return
        source, before = events[0].source, self.dropped()
        details = [event for event in events if type(event) in _DETAILS]
        others = [event for event in events if type(event) not in _DETAILS] if len(details) < len(events) else []
        self._add(REJECTIONS_SUFFIX, source, details)
        self._add(OTHERS_SUFFIX, source, [event for event in others if type(event) is not Heartbeat])
        for heartbeat in others:
            if type(heartbeat) is Heartbeat:
                self._spool.reserve(_HEARTBEAT_BYTES)
                heartbeat = replace(
                    heartbeat,
                    dropped_rejections=heartbeat.dropped_rejections + self._spool.dropped_rejections - before[0],
                    dropped_snapshots=heartbeat.dropped_snapshots + self._spool.dropped_snapshots - before[1],
                    dropped_attempts=heartbeat.dropped_attempts + self._spool.dropped_attempts,
                )
                self._spool.add(OTHERS_SUFFIX, source, encode_lines([heartbeat]), past_bound=True)
        self._news.set()

    def dropped(self) -> tuple[int, int]:
        return self._spool.dropped_rejections, self._spool.dropped_snapshots

    def wait_delivered(self, seconds: float) -> bool:
        """True once the destination has all that was sent and not dropped. False if an attempt fails, or in time."""
        deadline, failures = time.monotonic() + seconds, self._failures
        self._hurry.set()
        self._news.set()
        while self._spool.holds_own():
            if self._failures > failures or time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
        return True

    def sync(self) -> bool:
        """True if all that was sent and not dropped is delivered or safe on disk."""
        try:
            return self._spool.sync()
        except OSError:
            return False

    def close(self) -> None:
        """Try once more to deliver. What is left stays in the spool for the next process."""
        if self._closing.is_set():
            return
        delivered = self.wait_delivered(2 if self._complaint else 10)
        if not delivered and not self.sync() and not self.wait_delivered(10):
            lines = self._spool.in_memory()
            lost = ", ".join(counted(count_events(lines, kind), kind) for kind in ("rejection", "attempt", "snapshot"))
            log.error("events are lost, as neither %s nor any disk would take them: %s", self._transport.name, lost)
        self._closing.set()
        self._hurry.set()
        self._news.set()
        self._thread.join(2 if delivered else 0)

    def _add(self, suffix: str, source: str, events: Sequence[Event]) -> None:
        lines = io.BytesIO(encode_lines(events))
        while frame := lines.read(_FRAME_BYTES) + lines.readline():
            self._spool.add(suffix, source, frame)

    def _run(self) -> None:
        pause, next_look_at_others = 0.0, 0.0
        while not self._closing.is_set():
            if self._news.is_set():
                self._hurry.wait(_GATHER_SECONDS)  # Under a flood, fewer and larger batches cost the application less.
            self._news.clear()
            self._hurry.clear()
            try:
                busy = False
                if time.monotonic() >= next_look_at_others:
                    busy = self._spool.deliver_next(self._transport.deliver, own=False)
                    next_look_at_others = 0 if busy else time.monotonic() + 1
                busy |= self._spool.deliver_next(self._transport.deliver, own=True)
            except Exception as error:  # Whatever a client library raises, the batch stays and is tried again.
                self._note_failure(error)
                pause = min(pause * 2 or 0.1, _LONGEST_PAUSE_SECONDS)
                self._hurry.wait(pause * random.uniform(0.5, 1))
                continue
            if busy:
                if self._complaint:
                    log.warning("%s takes events again", self._transport.name)
                pause, self._complaint = 0, ""
            else:
                self._news.wait(0.25)
        self._transport.close()

    def _note_failure(self, error: Exception) -> None:
        self._transport.close()
        if (complaint := str(error) or type(error).__name__) != self._complaint:
            log.warning("cannot deliver events to %s, so they are spooled: %s", self._transport.name, complaint)
        self._complaint = complaint
        self._failures += 1


def check_destination(url: str) -> None:
    """Raises ValueError, with the cause, if `open_sink` would. Connects to nothing."""
    transport_for(url)
    _spool_bytes()


def open_sink(
    url: str, service: str = "", *, spool_directory: Path | None = None, spool_bytes: int | None = None
) -> SpoolingSink:
    """Start delivering to `url`, beginning with whatever earlier processes left for it."""
    transport = transport_for(url)
    # Processes send what others left in their spool, which a token for one service could not.
    is_apart = isinstance(transport, HttpTransport) and transport.is_for_one_service
    name = hashlib.sha256((f"{transport.name} {service}" if is_apart else transport.name).encode()).hexdigest()[:16]
    directory = (spool_directory or spool_root()) / name
    return SpoolingSink(transport, Spool(directory, spool_bytes or _spool_bytes(), _fallback_directories(name)))


def _fallback_directories(name: str) -> list[Path]:
    """The same for every process of a user, whatever is full at present, which `tempfile` would not promise."""
    user = os.geteuid() if hasattr(os, "geteuid") else "own"
    places = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp", "/dev/shm"
    return [Path(place, f"throttlewatch-spool-{user}-{name}").absolute() for place in dict.fromkeys(places)]


def spool_root() -> Path:
    if directory := os.environ.get("THROTTLEWATCH_SPOOL_DIR"):
        return Path(directory).absolute()
    # Unlike `Path.home`, this does not raise for a container's user who has no home.
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "throttlewatch", "spool").absolute()


def _spool_bytes() -> int:
    megabytes = os.environ.get("THROTTLEWATCH_SPOOL_MEGABYTES", "").strip() or str(DEFAULT_SPOOL_MEGABYTES)
    if not megabytes.isdecimal() or not int(megabytes):
        raise ValueError(f"THROTTLEWATCH_SPOOL_MEGABYTES is `{megabytes}`: expected a whole number, 1 or more")
    return int(megabytes) * 2**20
