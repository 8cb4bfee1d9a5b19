"""Fills the `changes` table: with marks, and with what follows from limiters' reports of their policies."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.versions import Run, Version, read_runs, read_versions, succession
from throttlewatch.events import POLICY_REPORT_SECONDS, clip
from throttlewatch.times import HOUR_MS, to_time

LONGEST_MARK = 1000
_REVISED_MS = POLICY_REPORT_SECONDS * 1000 + HOUR_MS
"""How far back a report can correct the record: its source's heartbeats may be as late as it is."""
_LIMITS = ("limit", "burst", "networks", "plans")
_LONGEST_IN_TEXT = 60


class Change(NamedTuple):
    ts: datetime
    service: str
    """Empty for a mark on every service."""
    kind: str
    policy: str
    setting: str
    before: str
    after: str
    text: str


def add_mark(store: EventStore, text: str, at: datetime, service: str = "") -> Change:
    if not 1 <= len(text := text.strip()) <= LONGEST_MARK:
        raise ThrottlewatchError(f"a mark needs a text, of at most {LONGEST_MARK:,} characters")
    if not 2000 <= at.year < 2100:
        raise ThrottlewatchError("the year of a mark must be from 2000 to 2099")
    mark = Change(at, clip(service.strip()), "mark", "", "", "", "", clip(text, 8 * LONGEST_MARK))
    _write(store, [mark])
    return mark


def record_changes(store: EventStore, reported_ms: int = 0, services: Collection[str] = ()) -> None:
    """Bring the table up to date with the reports from `reported_ms` on, whatever the order in which they came.

    It takes no lock: two writers find the same changes, and the next call corrects one that read too early.
    """
    changed = store.query("SELECT service FROM policy_reports GROUP BY service HAVING min(version) != max(version)")
    if not (services := [service for (service,) in changed if service in services or not services]):
        return
    since_ms = max(reported_ms - _REVISED_MS, 0)
    by_service, since = read_runs(store, services, since_ms), to_time(since_ms)
    versions = read_versions(store, {run.version for runs in by_service.values() for run in runs})
    found = {each for name, runs in by_service.items() for each in _changes(name, runs, versions) if each.ts >= since}
    recent = "kind != 'mark' AND ts >= {since:DateTime64(3, 'UTC')} AND has({services:Array(String)}, service)"
    known = set(select_changes(store, recent, since=since, services=services))
    _write(store, found - known, known - found)


def select_changes(store: EventStore, condition: str, **parameters: object) -> list[Change]:
    """Oldest first."""
    sql = f"SELECT toUnixTimestamp64Milli(ts), * EXCEPT ts FROM changes WHERE {condition} ORDER BY ALL"
    return [Change(to_time(at), *rest) for at, *rest in store.query(sql, parameters)]


def _write(store: EventStore, added: Iterable[Change], retracted: Collection[Change] = ()) -> None:
    rows = [
        change._asdict() | {"ts": f"{change.ts.timestamp():.3f}", "retracted": change in retracted}
        for change in (*added, *retracted)
    ]
    if rows:
        store.insert("change_entries", msgspec.json.Encoder().encode_lines(rows))


def _changes(service: str, runs: list[Run], versions: dict[int, Version]) -> Iterator[Change]:
    """Each setting by itself, since a reload during a rollout changes a limit under both releases."""
    settings = {version: _settings(versions[version]) for version in {run.version for run in runs} & versions.keys()}
    for policy, name in {place for each in settings.values() for place in each}:
        # A version has a say in what it could have set. That it lacks a policy shows in the policy's `limit`.
        section = (policy, "limit") if policy and name != "limit" else ("", "release" if name == "release" else "mode")
        values = {version: each.get((policy, name), "") for version, each in settings.items() if section in each}
        if len(set(values.values())) > 1:
            for (_, before), (at, after) in pairwise(succession(runs, values)):
                kind = name if name in ("mode", "profile", "release") else "policy" if policy else "file"
                kind = "limit" if policy and name in _LIMITS else kind
                yield Change(
                    to_time(at), service, kind, policy, name, before, after, _text(policy, name, before, after)
                )


def _settings(version: Version) -> dict[tuple[str, str], str]:
    """By policy and key. The file's own keys have no policy."""
    settings: dict[tuple[str, str], Any] = {("", "release"): version.release} if version.release else {}
    if version.config:
        file = msgspec.json.decode(version.config)
        for policy, keys in file.pop("policies").items():
            settings |= {(policy, name): value for name, value in {"mode": file.get("mode", "enforce"), **keys}.items()}
        settings |= {("", name): value for name, value in {**file, "mode": "", "profile": version.profile}.items()}
    return {place: value if type(value) is str else _json(value) for place, value in settings.items()}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _text(policy: str, name: str, before: str, after: str) -> str:
    if name == "limit" and not (before and after):
        return f"{policy}: added, with the limit {after}" if after else f"{policy}: removed"
    unset = "none" if name == "profile" else "the default"
    is_long = max(len(before), len(after)) > _LONGEST_IN_TEXT and name != "release"
    return f"{policy}{': ' * bool(policy)}{name} " + ("changed" if is_long else f"{before or unset} → {after or unset}")
