"""The faults that health rules look for. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from throttlewatch.alerts.evaluation.sources import Source
from throttlewatch.config.durations import format_duration
from throttlewatch.events import NO_STORE
from throttlewatch.health import diagnosis
from throttlewatch.health.faults import NEXT_STEP, Fault
from throttlewatch.notify.markup import escape_markup
from throttlewatch.state.records import Labels
from throttlewatch.text import counted
from throttlewatch.times import MINUTE_MS, SECOND_MS, iso, to_time

LONGEST_LAG_MS = 2 * MINUTE_MS
_FOR_EVER_MS = 2**62
Faults = dict[Labels, tuple[float, str]]
"""For each set of labels, a value and a summary."""

_NEXT_STEPS = {
    "source-silent": "check that the application runs, and read its log for why it cannot reach its `events` URL",
    "ingest-lag": "check the sender's clock and its log; for a topic, add ingest processes",
    "events-dropped": "raise `THROTTLEWATCH_SPOOL_MEGABYTES` in the application, or the topic's retention",
    "limiter-degraded": "check Redis and `store` in the policy file; with no Redis, make room in /dev/shm",
    "limit-multiplied": "set `store: redis://HOST:6379`; for the workers of one server, leave `store` out",
    "rule-failing": "mend the rule in the `rules` file, and run `throttlewatch check` on it",
    "receiver-failing": "check it under `receivers`, and try it with `throttlewatch alerts send-test`",
    "clickhouse-unreachable": diagnosis.CHECK_CLICKHOUSE,
}
_LAST_RESORT = "see this rule in the manual"
_PROXIES_LINE = re.compile(r'(`trusted_proxies: \[(?:[0-9a-f.:/", ]|private|cloudflare|fastly|unix)*\]`)')
_MOST_MISCONFIGURATIONS = 3


def of_sources(sources: Collection[Source], stalled: Collection[str], now_ms: int) -> dict[str, Faults]:
    """By rule name. `stalled` are the services that have an alert which only the lack of data keeps firing."""

    def by_service(faulty: Callable[[Source], bool], report: Callable[[list[Source]], tuple[float, str]]) -> Faults:
        services = defaultdict(list)
        for source in filter(faulty, sources):
            services[source.service].append(source)
        return {(("service", service),): report(own) for service, own in services.items()}

    heard = {source.service for source in sources if not source.overdue(now_ms)}
    quiet = set(stalled) - heard
    carried_on_until_ms: dict[str, int] = defaultdict(int)
    for source in sources:
        if source.sends_heartbeats:
            until_ms = source.watermark_ms if source.final or source.silent(now_ms) else _FOR_EVER_MS
            carried_on_until_ms[source.service] = max(carried_on_until_ms[source.service], until_ms)

    def is_silent(source: Source) -> bool:
        """One replica that is killed pages nobody, if another carries on past its next heartbeat."""
        is_last = carried_on_until_ms[source.service] <= source.watermark_ms + source.period_ms
        is_missed = (source.silent(now_ms) and is_last) or (source.service in quiet and not source.final)
        return is_missed and now_ms >= source.held_up_until_ms

    def is_late(source: Source) -> bool:
        return not source.overdue(now_ms) and _lag(source) > LONGEST_LAG_MS and now_ms >= source.held_up_until_ms

    def is_counting(source: Source) -> bool:
        return source.store not in ("", NO_STORE) and not (source.final or source.overdue(now_ms))

    store_counts = by_service(is_counting, _multiplied)

    def is_running(source: Source) -> bool:
        return not (source.final or source.silent(now_ms))

    return {
        "source-silent": by_service(is_silent, _silent),
        "ingest-lag": by_service(is_late, _lagging),
        "events-dropped": by_service(lambda one: one.dropped_at_ms == now_ms, _dropped),
        "limit-multiplied": {labels: fault for labels, fault in store_counts.items() if fault[0] > 1},
        "limiter-degraded": by_service(lambda one: one.degraded and is_running(one), _degraded),
        "limiter-misconfigured": by_service(
            lambda one: bool(one.misconfigurations) and is_running(one), _misconfigured
        ),
    }


def of_kafka(topics: Iterable[tuple[str, int, int]]) -> dict[str, Faults]:
    """By rule name, from each topic's name, lag and lost records."""
    behind: Faults = {}
    lossy: Faults = {}
    for topic, lag, lost in topics:
        if lag > LONGEST_LAG_MS:
            waited = format_duration(lag - lag % SECOND_MS)
            behind[(("topic", topic),)] = lag // SECOND_MS, f"The oldest record not yet stored has waited {waited}"
        if lost:
            lossy[(("topic", topic),)] = lost, f"Kafka removed {counted(lost, 'record')} unread"
    return {"ingest-lag": behind, "events-dropped": lossy}


def of_pipeline(found: Collection[Fault], is_proven: bool) -> dict[str, Faults]:
    """By rule name, from what the monitor found. Rules that it could not check are left out."""
    readable = all(fault.rule != "clickhouse-unreachable" for fault in found)
    faults: dict[str, Faults] = {rule: {} for rule in diagnosis.RULES if readable}
    if not is_proven:
        faults.pop("ingest-stalled", None)
    for fault in found:
        faults.setdefault(fault.rule, {})[fault.labels] = fault.value, summary_of(fault)
    return faults


def summary_of(fault: Fault) -> str:
    return f"{fault.cause}{': ' + as_summary(fault.detail) if fault.detail else ''}{NEXT_STEP}{fault.next_step}"


def with_next_step(rule: str, summary: str) -> str:
    return summary if NEXT_STEP in summary else summary.rstrip(".") + NEXT_STEP + _NEXT_STEPS.get(rule, _LAST_RESORT)


def obstacles(faults: Mapping[str, Faults], unheard: bool) -> list[Fault]:
    """Those of an evaluation's faults that let a breach go untold. `unheard` says that every receiver is failing."""
    causes = {"clickhouse-unreachable": "ClickHouse cannot be read", "rule-failing": "A rule cannot be evaluated"}
    causes |= {"receiver-failing": "No receiver takes notifications"} if unheard else {}
    return [
        Fault(rule, cause, _NEXT_STEPS[rule], summary.partition(NEXT_STEP)[0], labels)
        for rule, cause in causes.items()
        for labels, (_, summary) in faults.get(rule, {}).items()
    ]


def of_errors(label: str, errors: Mapping[str, str]) -> Faults:
    """A fault for each thing, named by `label`, that has an error."""
    return {((label, name),): (1, as_summary(error)) for name, error in errors.items()}


def as_summary(error: str) -> str:
    return escape_markup(" ".join(error.replace("`", "'").split()), 300)


def _lag(source: Source) -> int:
    return source.last_seen_ms - source.watermark_ms - source.period_ms


def _which(sources: list[Source]) -> str:
    hosts = sorted({escape_markup(source.host) for source in sources if source.host})
    where = f" on {', '.join(hosts[:5])}{' and others' if len(hosts) > 5 else ''}" if hosts else ""
    return f"{counted(len(sources), 'source')}{where}"


def _silent(sources: list[Source]) -> tuple[float, str]:
    since = iso(to_time(max(source.watermark_ms for source in sources)))
    return len(sources), f"Nothing from {_which(sources)} since {since}; with no data, alerts do not resolve"


def _lagging(sources: list[Source]) -> tuple[float, str]:
    seconds = max(map(_lag, sources)) // SECOND_MS
    late = format_duration(seconds * SECOND_MS)
    return seconds, f"Events of {_which(sources)} arrive {late} late, or the sender's clock is that far behind"


def _dropped(sources: list[Source]) -> tuple[float, str]:
    total = sum(source.dropped for source in sources)
    return total, f"{counted(total, 'event')} dropped so far by {_which(sources)}"


def _degraded(sources: list[Source]) -> tuple[float, str]:
    return len(sources), f"The shared store cannot be used by {_which(sources)}"


def _multiplied(sources: list[Source]) -> tuple[float, str]:
    """The value is the number of separate stores: each process's memory, each host's, and Redis."""
    stores = len({(one.store, {"memory": id(one), "host": one.host}.get(one.store)) for one in sources})
    return stores, f"Callers get up to {stores} times each limit, since {_which(sources)} do not share one store"


def _misconfigured(sources: list[Source]) -> tuple[float, str]:
    """In the words of the limiters' own logs, the commonest first."""
    told = Counter(message for source in sources for message in source.misconfigurations)
    parts = [message.partition(NEXT_STEP) for message, _ in told.most_common(_MOST_MISCONFIGURATIONS)]
    causes = ". ".join(dict.fromkeys(as_summary(cause) for cause, _, _ in parts))
    steps = "; and ".join(dict.fromkeys(_as_step(step) for _, _, step in parts if step))
    return len(sources), f"{causes} ({_which(sources)})" + (NEXT_STEP + steps if steps else "")


def _as_step(step: str) -> str:
    """A sender's text is escaped, but for a list of proxies, which must stay fit to paste."""
    pieces = _PROXIES_LINE.split(step)
    pieces[::2] = ["`".join(escape_markup(text, 300) for text in piece.split("`")) for piece in pieces[::2]]
    return "".join(pieces)
