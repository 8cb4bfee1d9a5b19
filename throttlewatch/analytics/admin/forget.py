"""Erases one person from every table. Counts that name nobody, the snapshots, stay."""

import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from throttlewatch.analytics.admin.person import Name, Person, is_named_by_sql
from throttlewatch.analytics.engine.statements import LONG_STATEMENT
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand import summaries
from throttlewatch.analytics.user_sql.sandbox.snapshots import remaining_snapshots
from throttlewatch.analytics.writing import reconciler
from throttlewatch.analytics.writing.identities import statement_sized, string_literal
from throttlewatch.analytics.writing.maintenance import delete_rows, kill_mutations, mutate
from throttlewatch.events import clip
from throttlewatch.state.people_records import ERASED

_PURGE_SECONDS = 60
_TABLES = (
    "rejections",
    "attempts",
    "demand",
    "usage_entries",
    "dead_letters",
    "log_refusals",
    "held_events",
    "alert_versions",
    "audit_entries",
    "change_entries",
    summaries.TABLE,
)
_AFTER_GROUPING = {"query_plan_filter_push_down": 0}
_KEY_PART, _ESCAPED = string_literal(r"(?:\\.|[^|\\])+"), string_literal(r"\\(.)")

Changes = Mapping[str, tuple[str, str]]
"""For each column, the condition under which it changes and its new value."""


def name_as_stored(store: EventStore, text: str) -> Name:
    """Client ids are compared exactly, so another form of one is another client, unless it is an e-mail address."""
    name = Name(text)
    if name.is_unique:
        return name
    alike = f"SELECT DISTINCT client FROM rejections WHERE client_kind = 'client' AND {name.is_value_sql('client')}"
    alike += f" UNION ALL SELECT key FROM usage WHERE key_kind = 'client' AND {name.is_value_sql('key')} GROUP BY key"
    return Name(text, frozenset(client for (client,) in store.query(alike)) - {clip(text), clip(text.strip())})


def forget(store: EventStore, person: Person) -> Counter[str]:
    """Delete the person's own rows. Returns the rows affected, by what was done.

    Where they are only mentioned, as another's target or in a forwarding header, that field is blanked and the row
    still counts. Attempts on their account are their own, since their logins are among those.
    """
    counts = Counter(rejections=0)
    with store.lock(reconciler.LOCK):  # First, or they could be stored after the rest are gone.
        fields = [f"JSONExtractString(event, '{name}')" for name in ("client", "user", "ip", "target")]
        delete_rows(store, "held_events", person.owns_row_sql(fields))

    in_labels = f"arrayExists(label -> {person.is_value_sql('label')}, mapValues(labels))"
    anywhere = {
        "forwarded_for": (person.is_in_text_sql("forwarded_for"), "''"),
        "labels": (in_labels, f"mapFilter((name, label) -> NOT {person.is_value_sql('label')}, labels)"),
    }
    in_rejections = {
        "target": (person.is_value_sql("target"), "''"),
        # Addresses that share an IPv6 prefix keep it as their own key.
        "key": (_is_in_key(person, "key", unless="part = client"), "''"),
    }
    own_rejections = person.owns_row_sql(["client", "user", "ip"])
    with ThreadPoolExecutor(1, "forget") as other_core:  # A part is rewritten by one thread, and these are the largest.
        rejections = other_core.submit(_erase, store, "rejections", anywhere | in_rejections, own_rejections)
        own_attempts = person.owns_row_sql(["client", "user", "ip", "target"])
        counts["attempts"], counts["mentions"] = _erase(store, "attempts", anywhere, own_attempts)
        counts.update(_forget_outside_requests(store, person))
        counts["rejections"], mentions = rejections.result()
    counts["mentions"] += mentions
    return counts


def _forget_outside_requests(store: EventStore, person: Person) -> Counter[str]:
    counts: Counter[str] = Counter()
    # Their rows stay, or a log that is imported again would be paired otherwise.
    in_log = f"({person.is_value_sql('ip')} OR {person.is_in_text_sql('forwarded_for')})"
    blanks = dict.fromkeys(("ip", "forwarded_for", "user_agent", "request_id", "path"), (in_log, "''"))
    counts["mentions"] += _update(store, "log_refusals", blanks | {"deferred": (in_log, "false")})

    counts["mentions"] += delete_rows(store, "change_entries", f"kind = 'mark' AND {person.is_in_text_sql('text')}")

    theirs = _is_in_key(person, "k")
    without_them = {
        column: (f"arrayExists(k -> {theirs}, keys)", f"arrayFilter((value, k) -> NOT {theirs}, {column}, keys)")
        for column in ("keys", "peaks", "asked")
    }
    counts["demand"] = _update(store, "demand", without_them)
    with store.lock(summaries.LOCK):  # They are made again from what is left.
        delete_rows(store, summaries.TABLE, f"arrayExists(k -> {theirs}, keys)")
    # Each key is judged once, in the rollup, and not at each of its rows.
    keys = store.query(f"SELECT key AS k FROM usage_entries GROUP BY key HAVING {theirs}", settings=_AFTER_GROUPING)
    for some in statement_sized((string_literal(key) for (key,) in keys), len):
        counts["usage"] += delete_rows(store, "usage_entries", f"key IN ({','.join(some)})")
    counts["dead_letters"] = delete_rows(store, "dead_letters", person.is_in_text_sql("concat(line, ' ', reason)"))
    return counts


def forget_in_copies(store: EventStore, person: Person) -> tuple[set[str], set[str]]:
    """Delete the copies of alerts and audit entries that name them, whichever host's state those came from.

    Returns the ids of both.
    """
    in_labels = is_named_by_sql(person, "labels")
    in_audit = [in_labels, person.is_in_text_sql("detail")]
    in_audit += [person.is_value_sql(name) for name in ("actor", "claimed_name", "address") if person.is_unique]
    deleted = []
    for table, condition in (("alert_versions", in_labels), ("audit_entries", " OR ".join(in_audit))):
        deleted.append({id for (id,) in store.query(f"SELECT id FROM {table} WHERE {condition}")})
        delete_rows(store, table, condition)
    if person.is_unique:
        _update(store, "alert_versions", {"acknowledged_by": (person.is_value_sql("acknowledged_by"), f"'{ERASED}'")})
    return deleted[0], deleted[1]


def purge(store: EventStore) -> bool:
    """Remove what erasing leaves on disk: the statements, and the replaced files. False if some files remain."""
    kill_mutations(store, "is_done")
    replaced = f"""
        SELECT name, table FROM system.parts WHERE database = currentDatabase() AND NOT active AND table IN {_TABLES}
    """

    def leftovers() -> set[object]:
        """Users' queries read links to the files as they were."""
        return {*store.query(replaced), *remaining_snapshots(store)}

    waiting, deadline = leftovers(), time.monotonic() + _PURGE_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.2)
        waiting &= leftovers()
    return not waiting


def key_parts(key: str) -> str:
    """What a key may name: itself, and each of the parts that it joins, with and without a mark of their kind."""
    joined = rf"arrayMap(piece -> replaceRegexpAll(piece, {_ESCAPED}, '\\1'), extractAll({key}, {_KEY_PART}))"
    unmarked = "replaceRegexpOne(piece, '^(user|client|ip):', '')"
    return f"arrayFlatten(arrayMap(piece -> [piece, {unmarked}], arrayPushBack({joined}, {key})))"


def _is_in_key(person: Person, key: str, unless: str = "false") -> str:
    is_theirs = f"NOT ({unless}) AND {person.is_value_sql('part')}"
    return f"({person.may_be_in_sql(key)} AND arrayExists(part -> {is_theirs}, {key_parts(key)}))"


def _update(store: EventStore, table: str, changes: Changes) -> int:
    return _erase(store, table, changes, "false")[1]


def _erase(store: EventStore, table: str, changes: Changes, own: str) -> tuple[int, int]:
    """Delete the rows that meet `own` and change others, in one rewrite. Returns how many of each there were."""
    mentioned = " OR ".join(dict.fromkeys(found for found, _ in changes.values()))
    assignments = ", ".join(f"{column} = if({found}, {new}, {column})" for column, (found, new) in changes.items())
    counting = f"SELECT countIf({own}), countIf(({mentioned}) AND NOT ({own})) FROM {table}"
    [(deleted, changed)] = store.query(counting, settings=LONG_STATEMENT)
    steps = [f"DELETE WHERE {own}"] * bool(deleted) + [f"UPDATE {assignments} WHERE {mentioned}"] * bool(changed)
    if steps:
        mutate(store, table, ", ".join(steps))
    return deleted, changed
