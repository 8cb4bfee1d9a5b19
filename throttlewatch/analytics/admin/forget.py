"""Erases one person from every table. Counts that name nobody, the snapshots, stay."""

import json
import re
import time
from collections.abc import Collection

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.maintenance import delete_rows, mutate

_PURGE_SECONDS = 60


def forget(store: EventStore, names: Collection[str], keys: Collection[str] = ()) -> dict[str, int]:
    """Erase a client or an address, given as all its `names`. `keys` are further spellings in policies' keys.

    The person's own rejections are deleted. Where they are only mentioned, as another's target or in a forwarding
    header, that field is blanked and the row still counts. Returns the rows affected, by what was done.
    """
    listed = f"[{', '.join(map(string_literal, names))}]"
    parts = f"[{', '.join(map(string_literal, _key_parts({*names, *keys})))}]"
    spellings = {*names, *(json.dumps(name, ensure_ascii=only)[1:-1] for name in names for only in (True, False))}
    pattern = string_literal(rf"(?i)(^|[^\w.@-])({'|'.join(map(_escape, spellings))})($|[^\w.@-])")
    counts = {"rejections": delete_rows(store, "rejections", f"hasAny({listed}, [client, user, ip])")}

    mentions = {
        "target": f"has({parts}, lowerUTF8(trimBoth(target)))",
        # Addresses that share an IPv6 prefix keep it as their own key.
        "key": f"arrayExists(part -> part != client AND {_holds_part('key')}, {parts})",
        "forwarded_for": f"match(forwarded_for, {pattern})",
    }
    blanked = ", ".join(f"{column} = if({found}, '', {column})" for column, found in mentions.items())
    counts["mentions"] = _update(store, "rejections", blanked, " OR ".join(f"({each})" for each in mentions.values()))

    # A long key is cut, and ends in an ellipsis and a digest.
    cut_part = "extract(lowerUTF8(k), '([^|]{8,})…[0-9a-f]{16}$')"
    theirs = f"arrayExists(part -> {_holds_part('k')} OR ({cut_part} != '' AND startsWith(part, {cut_part})), {parts})"
    filtered = ", ".join(
        f"{column} = arrayFilter((value, k) -> NOT {theirs}, {column}, keys)" for column in ("keys", "peaks", "asked")
    )
    counts["demand"] = _update(store, "demand", filtered, f"arrayExists(k -> {theirs}, keys)")
    counts["dead_letters"] = delete_rows(store, "dead_letters", f"match(line, {pattern})")
    return counts


def purge(store: EventStore) -> bool:
    """Remove what erasing leaves on disk: the statements, and the replaced files. False if some files remain."""
    store.command("KILL MUTATION WHERE database = currentDatabase() AND is_done")
    replaced = """
        SELECT name, table FROM system.parts WHERE database = currentDatabase() AND NOT active
            AND table IN ('rejections', 'demand', 'dead_letters', 'alert_versions')
    """
    waiting, deadline = set(store.query(replaced)), time.monotonic() + _PURGE_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.2)
        waiting &= set(store.query(replaced))
    return not waiting


def _key_parts(names: Collection[str]) -> set[str]:
    """Names as the limiter may write them in a key: marked with their kind, and escaped when joined to others."""
    marked = {kind + name.strip().lower() for name in names for kind in ("", "user:", "client:")}
    return marked | {re.sub(r"[\\|]", r"\\\g<0>", part) for part in marked}


def _holds_part(key: str) -> str:
    return f"position(concat('|', lowerUTF8({key}), '|'), concat('|', part, '|')) > 0"


def _update(store: EventStore, table: str, assignments: str, condition: str) -> int:
    if count := int(store.value(f"SELECT count() FROM {table} WHERE {condition}")):
        mutate(store, table, f"UPDATE {assignments} WHERE {condition}")
    return count


def _escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
