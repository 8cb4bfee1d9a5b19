"""An engine in a live process: its store, the thread that sends events and follows edits, forks and shutdown."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from throttlewatch.config.file_watch import FileWatch
from throttlewatch.events import Sink, delivery
from throttlewatch.limiter import isolation, lifecycle
from throttlewatch.limiter.engine import Engine
from throttlewatch.limiter.handles import Handles
from throttlewatch.limiter.overrides.follower import OverrideFollower
from throttlewatch.limiter.policies.schema import FIXED_AT_START, ConfigError, LimiterConfig, load_config
from throttlewatch.limiter.reporting.emitter import Emitter
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.stores.factory import open_store
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import Store
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

TICK_SECONDS = 0.2


class Runtime:
    """Events go to `sink`, or without one to the policy file's `events`."""

    is_gate = False
    """Heartbeats say so. Set it before the first request."""

    def __init__(
        self,
        config: LimiterConfig,
        clock: Callable[[], float],
        sink: Sink | None,
        origin: Path,
        application: str | None,
    ) -> None:
        """`config` comes from the file `origin`. Quotas are kept under the name `application`, if there is one."""
        self._stated, config = config, isolation.isolated(config, origin)
        self._ticker = Ticker("throttlewatch-emitter", TICK_SECONDS, self._tick)
        self._sink, store = sink, open_store(config, clock, application)
        self.engine = Engine(config, store, self._new_recorder(config, clock, sink), clock)
        self._emitter, self.handles = self._new_emitter(sink), Handles(self.engine)
        self._own_source = secrets.token_hex(12)
        url = config.overrides_url
        self.follower = OverrideFollower(self.engine, url, self._source) if url else None
        self._watch: FileWatch | None = None
        self.load: Callable[[Path], LimiterConfig] = load_config
        self._serving = False
        self._run_is_open = True
        lifecycle.enrol(self)
        self._start_ticking()
        for hear in isolation.on_new_runtime:
            hear(self)

    def _new_recorder(self, config: LimiterConfig, clock: Callable[[], float], sink: Sink | None) -> Recorder:
        keeps = sink is not None or bool(config.events)
        return Recorder(
            config.service, clock, keeps=keeps, on_activity=self._begin_second, on_backlog=self._ticker.hurry
        )

    def _new_emitter(self, sink: Sink | None) -> Emitter | None:
        engine, config = self.engine, self.engine.policies.config
        if sink is None and not config.events:
            return None
        open_sink = partial(delivery.open_sink, config.events or "") if sink is None else lambda: sink
        emitter = Emitter(
            config, engine.recorder, engine.store, open_sink, engine.misconfigurations.found, lambda: self.is_gate
        )
        emitter.versions.begin(engine.clock())
        return emitter

    @contextmanager
    def under_test(self, clock: Callable[[], float], sink: Sink) -> Iterator[None]:
        """For a while, count in empty memory on this clock, and send to this sink."""
        before = self.engine.store, self.engine.clock, self._sink
        self._rewire(MemoryStore(clock), clock, sink)
        try:
            yield
        finally:
            self._rewire(*before)

    def _rewire(self, store: Store, clock: Callable[[], float], sink: Sink | None) -> None:
        self.close()
        self.engine.rewire(store, self._new_recorder(self.engine.policies.config, clock, sink), clock)
        self._emitter = self._new_emitter(sink)

    def _source(self) -> str:
        return self._emitter.source if self._emitter else f"{self._own_source}-{os.getpid()}"

    def watch(self, watch: FileWatch) -> None:
        self._watch = watch
        self._start_ticking()

    def reload(self) -> None:
        if self._watch is None:
            raise ConfigError("this limiter was not made from a file")
        config, old = self.load(self._watch.path), self.engine.policies.config
        if fixed := [key for key in FIXED_AT_START if getattr(config, key) != getattr(self._stated, key)]:
            log.warning("%s: a change to %s takes effect at the next restart", self._watch.path, ", ".join(fixed))
        config, now = config.model_copy(update={key: getattr(old, key) for key in FIXED_AT_START}), self.engine.clock()
        self.engine.apply(config)
        if self._emitter is not None:
            self._emitter.versions.apply(config, now)
        log.warning("%s: reloaded, with the profile %s", self._watch.path, config.profile or "(none)")

    def _begin_second(self) -> None:
        self.engine.misconfigurations.sample()
        self.begin_serving()

    def begin_serving(self) -> None:
        if self._serving:
            return
        self._run_is_open = True
        self._start_ticking()
        self.engine.store.start()
        is_worker, self._serving = lifecycle.begin_serving(), True  # Last, so that an interrupted start is made again.
        if is_worker and type(self.engine.store) is MemoryStore:
            log.warning(
                "This worker process counts in its own memory, so N workers admit N times each limit. "
                "Leave `store` out of the policy file to share the counters, or on Windows set it to redis://..."
            )

    def _start_ticking(self) -> None:
        if lifecycle.is_before_uwsgi_fork():
            return
        if self._emitter is not None or self._watch is not None:
            self._ticker.start()
        if self.follower is not None:
            self.follower.start()

    def _tick(self) -> None:
        self.flush()
        self._follow_edits()

    def _follow_edits(self) -> None:
        if self._watch is not None and self._watch.changed():
            try:
                self.reload()
            except ConfigError as error:
                log.error("The edited policy file was not applied, and the old policies stay in force.\n%s", error)

    def flush(self) -> None:
        if self._emitter is not None and self._run_is_open:
            self._emitter.flush(self.engine.policies.by_name.values(), serving=self._serving)

    def close(self) -> None:
        self.handles.close()
        self._ticker.stop()
        if self.follower is not None:
            self.follower.stop()
        with self.engine.recorder.lock:
            was_open, was_serving = self._run_is_open, self._serving
            self._rest()
        if self._emitter is not None and was_open:
            self._emitter.flush(self.engine.policies.by_name.values(), serving=was_serving, final=True)
        self.engine.store.close()

    def _rest(self) -> None:
        """Have the next request, if there is one, begin a new run."""
        self._serving = self._run_is_open = False
        self.engine.recorder.end_second()

    def before_fork(self) -> None:
        if not self._serving and (self._emitter is None or self._emitter.sink is None):
            # A process that forks before it serves is a server's master, and has nothing to report.
            self._ticker.stop()
            if self.follower is not None:
                self.follower.stop()
            for _ in range(2):  # An edit counts at the second look. A new worker must not start on old policies.
                self._follow_edits()
            self._run_is_open = self._serving or (self._emitter is not None and self._emitter.sink is not None)
            if self._run_is_open:
                self._start_ticking()
        if self._emitter is not None:
            self._emitter.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self.engine.recorder.forget()
            self._rest()
            self._ticker.after_fork()
            self.engine.store.after_fork()
            self.engine.after_fork()
            self.handles.after_fork()
        if self._emitter is not None:
            if in_child:
                lifecycle.abandon(self._emitter.sink)
                self._emitter.new_run()
            self._emitter.lock.release()
        if in_child and self.follower is not None:
            self.follower.after_fork()
            self.follower.start()
        if in_child and self._watch is not None:
            self._ticker.start()  # A worker follows edits before its first request too.
