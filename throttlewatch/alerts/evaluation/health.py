"""The faults that health rules look for. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from throttlewatch.alerts.evaluation.sources import Source
from throttlewatch.alerts.notify.messages import escape_markup
from throttlewatch.alerts.settings import format_duration
from throttlewatch.state.records import Labels
from throttlewatch.text import counted
from throttlewatch.times import MINUTE_MS, SECOND_MS, iso, to_time

LONGEST_LAG_MS = 2 * MINUTE_MS
HEALTH_LABELS = ("service", "topic", "receiver", "failing_rule")

Faults = dict[Labels, tuple[float, str]]
"""For each set of labels, a value and a summary."""


def of_sources(sources: Collection[Source], stalled: Collection[str], now_ms: int) -> dict[str, Faults]:
    """By rule name. `stalled` are the services that have an alert which only the lack of data keeps firing."""

    def by_service(faulty: Callable[[Source], bool], report: Callable[[list[Source]], tuple[float, str]]) -> Faults:
        services = defaultdict(list)
        for source in filter(faulty, sources):
            services[source.service].append(source)
        return {(("service", service),): report(own) for service, own in services.items()}

    heard = {source.service for source in sources if not source.overdue(now_ms)}
    quiet = set(stalled) - heard
    return {
        "source-silent": by_service(
            lambda one: one.silent(now_ms) or (one.service in quiet and not one.final), _silent
        ),
        "ingest-lag": by_service(lambda one: not one.overdue(now_ms) and _lag(one) > LONGEST_LAG_MS, _lagging),
        "events-dropped": by_service(lambda one: one.dropped_at_ms == now_ms, _dropped),
        "limiter-degraded": by_service(lambda one: one.degraded and not (one.final or one.silent(now_ms)), _degraded),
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
    return len(sources), f"Limits are counted per process by {_which(sources)}"
