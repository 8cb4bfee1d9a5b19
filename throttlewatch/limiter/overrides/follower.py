"""Keeps an engine's overrides as the server has them, on a thread of its own."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from throttlewatch.events.overrides import Feed, FeedReport, OverrideEntry
from throttlewatch.limiter.engine import Engine
from throttlewatch.limiter.overrides.client import FeedClient
from throttlewatch.limiter.overrides.reset_keys import claims_to_reset, resets_done
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

POLL_SECONDS = 1.0
REPORT_SECONDS = 30
_SWEEP_SECONDS = 5
_CLOCK_TOLERANCE_SECONDS = 1


class OverrideFollower:
    """Whatever becomes of the server, the last overrides stay in force until their own time is up."""

    def __init__(self, engine: Engine, url: str, source: Callable[[], str]) -> None:
        self._engine, self._source = engine, source
        self._client = FeedClient(url, engine.policies.config.service)
        self._ticker = Ticker("throttlewatch-overrides", POLL_SECONDS, self.sync)
        self._due_resets: dict[str, OverrideEntry] = {}
        self._kept_resets: dict[str, OverrideEntry] = {}
        self._cursor = self._saved_cursor = self._applied_cursor = ""
        self._reported: tuple[str, str, LimiterConfig] | None = None
        self._report_at = self._sweep_at = 0.0
        self._complaints: dict[str, str] = {}
        self._clock_ahead = self._saved_clock_ahead = 0.0
        self._stopping = False
        self._load_copy()

    def start(self) -> None:
        self._stopping = False
        self._ticker.start()
        self._ticker.hurry()

    def stop(self) -> None:
        """Send the server a final report, unless it was not answering."""
        self._stopping = True
        self._client.server.interrupt()
        self._ticker.stop()
        reported, self._reported = self._reported, None
        if reported is not None and "fetch" not in self._complaints:
            with suppress(Exception):
                self._client.resume(in_a_hurry=True)
                self._report(reported[0], final=True)
        self._client.resume()

    def after_fork(self) -> None:
        """A server's master may have stopped following long ago, while its other workers kept the copy fresh."""
        self._ticker.after_fork()
        self._client.after_fork()
        self._reported = None
        self._load_copy()

    def _load_copy(self) -> None:
        if (feed := self._client.load(unless_at=self._cursor)) is not None:
            self._take(feed)
            self._saved_cursor = feed.cursor
            self._clock_ahead = self._saved_clock_ahead = feed.clock_ahead

    def sync(self) -> None:
        complaint = f"cannot fetch overrides from {self._client.name}, so the last ones stay in force"
        fetched = self._attempt("fetch", self._fetch, complaint)
        self._apply_resets()
        self._sweep()
        if fetched and (self._saved_cursor, self._saved_clock_ahead) != (self._cursor, self._clock_ahead):
            self._attempt("save", self._save, "cannot keep overrides on disk, so a restart needs the server")
        state = self._source(), self._applied_cursor, self._engine.policies.config
        if fetched and (state != self._reported or time.monotonic() >= self._report_at):
            self._report_at = time.monotonic() + REPORT_SECONDS
            if self._attempt("report", lambda: self._report(state[0]), "cannot report which overrides are applied"):
                self._reported = state

    def _attempt(self, step: str, action: Callable[[], None], complaint: str) -> bool:
        """Each failure of a step is logged once."""
        try:
            action()
        except Exception as error:
            self._client.server.close()
            cause = str(error) or type(error).__name__
            if not self._stopping:
                if self._complaints.get(step) != cause:
                    log.warning("%s: %s", complaint, cause)
                self._complaints[step] = cause
            return False
        self._complaints.pop(step, None)
        return True

    def _fetch(self) -> None:
        """The server's times are moved to this clock. When either clock is set, all are moved again."""
        before, feed, after = self._engine.clock(), self._client.fetch(self._cursor), self._engine.clock()
        ahead = self._clock_ahead
        if feed.now and not before - _CLOCK_TOLERANCE_SECONDS <= feed.now + ahead <= after + _CLOCK_TOLERANCE_SECONDS:
            ahead = (before + after) / 2 - feed.now
            feed = feed if feed.whole else self._client.fetch("")
        for entry in feed.added:
            entry.expires_at += ahead
        self._take(feed)
        self._clock_ahead = ahead

    def _take(self, feed: Feed) -> None:
        index, now = self._engine.overrides, self._engine.clock()
        added = {entry.id: entry for entry in feed.added if entry.expires_at > now}
        ended = (index.by_id.keys() | self._kept_resets.keys()) - added.keys() if feed.whole else feed.ended
        for entry in added.values():
            if entry.action != "reset":
                if index.by_id.get(entry.id) != entry:
                    index.add(entry)
            else:
                if entry.id not in self._kept_resets:
                    self._due_resets[entry.id] = entry
                self._kept_resets[entry.id] = entry
        for override_id in ended:
            index.remove(override_id)
            self._kept_resets.pop(override_id, None)
            self._due_resets.pop(override_id, None)
        if added or ended:
            self._engine.policies.follow_overrides()
        self._cursor = feed.cursor

    def _apply_resets(self) -> None:
        for reset in list(self._due_resets.values()):
            if not self._engine.store.reset(
                claims_to_reset(self._engine.policies, reset), resets_done().claim(reset.id)
            ):
                return
            del self._due_resets[reset.id]
        self._applied_cursor = self._cursor

    def _sweep(self) -> None:
        """A request looks at the time for itself. This frees memory."""
        index, now = self._engine.overrides, self._engine.clock()
        if abs(now - self._sweep_at) >= _SWEEP_SECONDS:
            self._sweep_at = now
            resets = [reset.id for reset in self._kept_resets.values() if reset.expires_at <= now]
            self._take(Feed(self._cursor, ended=[*index.expired(now), *resets]))

    def _save(self) -> None:
        entries = [*self._engine.overrides.by_id.values(), *self._kept_resets.values()]
        whole = Feed(self._cursor, True, entries, clock_ahead=self._clock_ahead)
        self._client.save(whole, even_if_current=self._saved_clock_ahead != self._clock_ahead)
        self._saved_cursor, self._saved_clock_ahead = self._cursor, self._clock_ahead

    def _report(self, source: str, final: bool = False) -> None:
        config = self._engine.policies.config
        report = FeedReport(
            source=source,
            service=config.service,
            host=socket.gethostname(),
            pid=os.getpid(),
            cursor=self._applied_cursor,
            trusted_proxies=config.trusted_proxies if isinstance(config.trusted_proxies, list) else [],
            final=final,
        )
        self._client.report(report)
