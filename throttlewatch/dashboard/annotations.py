"""What time charts mark: changes, and the starts and ends of overrides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.changes import read_changes
from throttlewatch.analytics.queries.pages.scope import Scope, utc_datetime
from throttlewatch.analytics.queries.pages.sharing import shared
from throttlewatch.events import ALL_POLICIES
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.state import StateUnavailable
from throttlewatch.state.override_records import Override
from throttlewatch.state.tables import overrides as stored_overrides

_MOST_OVERRIDES = 1000


@dataclass(frozen=True)
class Annotation:
    ts: datetime
    service: str
    """Empty for all."""
    policy: str
    kind: str
    """That of a change, or `override`."""
    text: str


def read_annotations(
    store: EventStore, api: OverrideApi, scope: Scope, overrides: Iterable[Override] | None = None
) -> list[Annotation]:
    """Oldest first. Unless `overrides` are given, a scope that names a caller has only that caller's."""
    start, end, filters = utc_datetime(scope.start), utc_datetime(scope.end), scope.filters
    changes = shared((store, "changes", start, end), lambda: read_changes(store, start, end))
    found = [Annotation(each.ts, each.service, each.policy, each.kind, each.text) for each in changes]
    caller = next(filter(None, map(filters.get, ("name", "client", "ip", "network", "user", "target"))), "")
    with suppress(StateUnavailable):  # The events can still be read.
        if overrides is None and caller:
            overrides = api.listed(past=None, limit=_MOST_OVERRIDES, caller=caller)[0]
        elif overrides is None:
            with api.state.reading() as db:
                overrides = stored_overrides.made_or_ended(db, start, min(end, api.now()), _MOST_OVERRIDES)
            if len(overrides) == _MOST_OVERRIDES:
                text = f"overrides older than the latest {_MOST_OVERRIDES:,} are not marked"
                found.append(Annotation(max(overrides[-1].created_at, start), "", "", "override", text))
        found += [each for override in overrides for each in _of(override, api.now()) if start <= each.ts < end]
    for name in filters.keys() & {"service", "policy"}:
        found = [each for each in found if getattr(each, name) in ("", filters[name])]
    return sorted(found, key=lambda each: each.ts)


def annotations_between(
    store: EventStore, api: OverrideApi, times: Sequence[datetime], labels: Mapping[str, str]
) -> list[Annotation]:
    """For a chart of these times, about whatever an alert's labels name."""
    if not times:
        return []
    filters = {name: value for name, value in labels.items() if (name, value) != ("policy", ALL_POLICIES)}
    return read_annotations(store, api, Scope(int(times[0].timestamp()), int(times[-1].timestamp()) + 1, filters))


def _of(override: Override, now: datetime) -> Iterator[Annotation]:
    subject, policy = ", ".join(override.subject.values()), f"{override.policy}: " * bool(override.policy)
    name = {"block": "block of", "limit": f"limit {override.limit} for", "reset": "unlock of"}[override.action]
    text = f"{policy}{name} {subject}"
    yield Annotation(override.created_at, override.service, override.policy, "override", text)
    if override.action != "reset" and override.expires_at <= now:
        yield Annotation(override.expires_at, override.service, override.policy, "override", f"{text} ended")
