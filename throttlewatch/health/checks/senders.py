"""Faults of applications and of the Kafka topic, which each evaluation finds in what has arrived."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from throttlewatch.config.durations import format_duration
from throttlewatch.events import NO_STORE
from throttlewatch.health.faults import NEXT_STEP, Fault, HealthEvidence, check, some_of
from throttlewatch.health.sources import LONGEST_LAG_MS, Liveness, Source
from throttlewatch.notify.markup import escape_error, escape_markup
from throttlewatch.state.records import Labels
from throttlewatch.text import counted
from throttlewatch.times import MINUTE_MS, SECOND_MS, iso, to_time

_PROXIES_LINE = re.compile(r'(`trusted_proxies: \[(?:[0-9a-f.:/", ]|private|cloudflare|fastly|unix)*\]`)')
_MOST_MISCONFIGURATIONS, _LATEST_STARTS = 3, 20


@dataclass(frozen=True)
class Senders(HealthEvidence):
    sources: Collection[Source]
    topics: Collection[tuple[str, int, int]]
    """Each one's name, its lag in milliseconds, and the records that it has lately lost."""
    starved_services: Collection[str]
    """Those with an alert that only the lack of data keeps firing."""
    now_ms: int

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.sources, self.now_ms)

    def by_service(self, is_faulty: Callable[[Source], object]) -> Iterator[tuple[Labels, list[Source]]]:
        services = defaultdict(list)
        for source in filter(is_faulty, self.sources):
            services[source.service].append(source)
        return (((("service", service),), own) for service, own in services.items())

    def running(self, is_faulty: Callable[[Source], object]) -> Iterator[tuple[Labels, list[Source]]]:
        return self.by_service(lambda source: is_faulty(source) and self.liveness.of(source) == "reporting")


def _which(sources: list[Source]) -> str:
    hosts = some_of(sorted(escape_markup(source.host) for source in sources if source.host))
    return counted(len(sources), "source") + (f" on {hosts}" if hosts else "")


@check(
    "source-silent",
    Senders,
    description="A service stopped sending without a final heartbeat, so its breaches may go unseen.",
    resolve_after="0",
    labels=("service",),
)
def source_silent(senders: Senders) -> Iterator[Fault]:
    quiet = set(senders.starved_services) - {
        each.service for each in senders.sources if not each.overdue(senders.now_ms)
    }

    def is_missed(source: Source) -> bool:
        state = senders.liveness.of(source)
        is_starved = state in ("silent", "ended") and source.service in quiet
        return not source.gate and ((state == "silent" and source.sends_heartbeats) or is_starved)

    step = "check that the application runs, and read its log for why it cannot reach its `events` URL"
    for labels, own in senders.by_service(is_missed):
        since = iso(to_time(max(source.watermark_ms for source in own)))
        cause = f"Nothing from {_which(own)} since {since}; with no data, alerts do not resolve"
        yield Fault(cause, step, labels=labels, value=len(own))


@check(
    "gate-down",
    Senders,
    description="No gate of a service is running, so its requests are neither limited, blocked nor counted.",
    resolve_after="0",
    severity="critical",
    labels=("service",),
)
def gate_down(senders: Senders) -> Iterator[Fault]:
    step = "start `throttlewatch gate`; if it runs, read its log for why it cannot reach its `events` URL"
    for labels, own in senders.by_service(lambda source: source.gate):
        if not any(senders.liveness.of(source) in ("reporting", "held up") for source in own):
            last = max(own, key=lambda source: source.last_sent_ms)
            what = "was stopped at" if last.final else "has been silent since"
            cause = f"The gate on {escape_markup(last.host)} {what} {iso(to_time(last.last_sent_ms))}"
            yield Fault(f"{cause}; without it, proxies let every request through", step, labels=labels)


@check(
    "ingest-lag",
    Senders,
    description="Events are stored long after they happen, so alerts come late.",
    window="2m",
    labels=("service", "topic"),
)
def ingest_lag(senders: Senders) -> Iterator[Fault]:
    def is_late(source: Source) -> bool:
        is_excused = source.overdue(senders.now_ms) or senders.now_ms < source.held_up_until_ms
        return source.lag_ms > LONGEST_LAG_MS and not is_excused

    step = "check the sender's clock and its log; for a topic, add ingest processes"
    for labels, own in senders.by_service(is_late):
        seconds = max(source.lag_ms for source in own) // SECOND_MS
        late = format_duration(seconds * SECOND_MS)
        cause = f"Events of {_which(own)} arrive {late} late, or the sender's clock is that far behind"
        yield Fault(cause, step, labels=labels, value=seconds)
    for topic, lag_ms, _ in senders.topics:
        if lag_ms > LONGEST_LAG_MS:
            cause = f"The oldest record not yet stored has waited {format_duration(lag_ms - lag_ms % SECOND_MS)}"
            yield Fault(cause, step, labels=(("topic", topic),), value=lag_ms // SECOND_MS)


@check(
    "events-dropped",
    Senders,
    description="Events were lost on the way, so counts are too low.",
    window="0",
    resolve_after="15m",
    labels=("service", "topic"),
    headline="Events were dropped lately. The counts are under Losses",
)
def events_dropped(senders: Senders) -> Iterator[Fault]:
    step = "raise `THROTTLEWATCH_SPOOL_MEGABYTES` in the application, or the topic's retention"
    for labels, own in senders.by_service(lambda source: source.dropped_at_ms == senders.now_ms):
        total = sum(source.dropped for source in own)
        yield Fault(f"{counted(total, 'event')} dropped so far by {_which(own)}", step, labels=labels, value=total)
    for topic, _, lost in senders.topics:
        if lost:
            yield Fault(f"Kafka removed {counted(lost, 'record')} unread", step, labels=(("topic", topic),), value=lost)


@check(
    "limiter-degraded",
    Senders,
    description="A limiter cannot use its store or has lost counters, so callers may get more than their limit.",
    labels=("service",),
)
def limiter_degraded(senders: Senders) -> Iterator[Fault]:
    step = "check Redis and `store` in the policy file; with no Redis, make room in /dev/shm"
    for labels, own in senders.running(lambda source: source.degraded):
        causes, steps = _in_their_words([message for source in own for message in source.store_faults])
        cause = f"{causes} ({_which(own)})" if causes else f"The shared store cannot be used by {_which(own)}"
        yield Fault(cause, steps or step, labels=labels, value=len(own))


@check(
    "quotas-lost",
    Senders,
    description="A service started without its earlier quota counters, so every caller has a new quota.",
    window="0",
    resolve_after="15m",
    labels=("service",),
)
def quotas_lost(senders: Senders) -> Iterator[Fault]:
    step = (
        "name the `service` in its policy file and put `THROTTLEWATCH_SPOOL_DIR` on a volume that outlasts a "
        "deployment, or set `store: redis://HOST:6379`"
    )
    for labels, own in senders.by_service(lambda source: senders.now_ms - source.quotas_lost_at_ms < MINUTE_MS):
        yield Fault(f"Quotas started from zero for {_which(own)}", step, labels=labels, value=len(own))


@check(
    "limit-multiplied",
    Senders,
    description="A service's hosts or workers count apart, so each of them admits the whole limit.",
    window="10m",  # Longer than old and new hosts overlap in a deployment.
    labels=("service",),
)
def limit_multiplied(senders: Senders) -> Iterator[Fault]:
    step = "set `store: redis://HOST:6379`; for the workers of one server, leave `store` out"
    for labels, running in senders.running(lambda source: source.store not in ("", NO_STORE)):
        # One that was killed seems to run for a minute, so only those count that were heard during each other's lives.
        starts = sorted({source.first_sent_ms for source in running})[-_LATEST_STARTS:]
        together = ([one for one in running if one.first_sent_ms <= at <= one.last_sent_ms] for at in starts)
        own = max(together, key=_stores)
        if (stores := _stores(own)) > 1:
            cause = f"Callers get up to {stores} times each limit, since {_which(own)} do not share one store"
            yield Fault(cause, step, labels=labels, value=stores)


def _stores(sources: list[Source]) -> int:
    """Each process's memory is one, as is each host's, and Redis."""
    return len({(one.store, {"memory": id(one), "host": one.host}.get(one.store)) for one in sources})


@check(
    "limiter-misconfigured",
    Senders,
    description="A limiter cannot tell callers apart, so it refuses the innocent or limits nobody.",
    labels=("service",),
)
def limiter_misconfigured(senders: Senders) -> Iterator[Fault]:
    for labels, own in senders.running(lambda source: source.misconfigurations):
        causes, steps = _in_their_words([message for source in own for message in source.misconfigurations])
        yield Fault(f"{causes} ({_which(own)})", steps or "read the application's log", labels=labels, value=len(own))


def _in_their_words(messages: list[str]) -> tuple[str, str]:
    """The causes and the fixes as the limiters' own logs have them, the commonest first."""
    parts = [message.partition(NEXT_STEP) for message, _ in Counter(messages).most_common(_MOST_MISCONFIGURATIONS)]
    causes = ". ".join(dict.fromkeys(escape_error(cause) for cause, _, _ in parts))
    return causes, "; and ".join(dict.fromkeys(_as_step(step) for _, _, step in parts if step))


def _as_step(step: str) -> str:
    """A sender's text is escaped, but for a list of proxies, which must stay fit to paste."""
    pieces = _PROXIES_LINE.split(step)
    pieces[::2] = ["`".join(escape_markup(text, 300) for text in piece.split("`")) for piece in pieces[::2]]
    return "".join(pieces)
