"""From tallies to events that list what every key has spent of each quota."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from math import log2

from throttlewatch.events import MAX_COUNT, Usage, clip
from throttlewatch.limiter.policies.policy import PolicyRate
from throttlewatch.limiter.reporting.tally import Tally, new_usage

KEYS_IN_AN_EVENT = 150
"""So many stay under the limit of an event line, even if every character needs a six-byte escape."""


def usage_events(tallies: Iterable[Tally], service: str, source: str, seq: Iterator[int]) -> Iterator[Usage]:
    """One day's seconds are merged, which matters to a simulation."""
    days: defaultdict[tuple[PolicyRate, int], list[tuple[int, Tally]]] = defaultdict(list)
    for tally in tallies:
        for rate, second in tally.usage:
            days[rate, second // 86_400].append((second, tally))
    for (rate, _), parts in days.items():
        used, refused = new_usage()
        for second, tally in parts:
            used.update(tally.usage[rate, second][0])
            refused.update(tally.usage[rate, second][1])
        keys = [key for key in {**used, **refused} if used[key] or key in refused]
        # Nothing orders the plans or limits of one second, so the higher counts as the later, as after an upgrade.
        rank = timedelta(milliseconds=int(19 * log2(rate.limit)))
        ts, policy = datetime.fromtimestamp(max(second for second, _ in parts), UTC) + rank, rate.policy
        terms = policy.name, rate.terms["limit"], rate.period
        for start in range(0, len(keys), KEYS_IN_AN_EVENT):
            some = keys[start : start + KEYS_IN_AN_EVENT]
            names = some if "".join(some).isascii() else list(map(clip, some))
            counts = [max(-MAX_COUNT, min(used[key], MAX_COUNT)) for key in some], [refused.get(key, 0) for key in some]
            labels = rate.plan, policy.unit, policy.key_kind
            yield Usage(1, source, next(seq), ts, service, *terms, names, *counts, *labels)
