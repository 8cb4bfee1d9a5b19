"""The keys whose demand belongs to a caller or an account that an alert names."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from throttlewatch.analytics.queries.demand.reports import IN_RANGE, KEY_LENGTH, PolicyReports
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import clip

_FIELDS = ("client", "user", "ip", "target", "key")
_KEY_PARTS = {"ip": "ip", "user": "user", "target": "target", "client": "client", "auto": "if(user = '', client, user)"}
_MOST_LITERAL_BYTES = 50_000
_NAMING = f"""
    FROM alerts ARRAY JOIN mapKeys(labels) AS field, mapValues(labels) AS name
    WHERE field IN {_FIELDS} AND name != '' AND labels['service'] IN ('', {{service:String}})
        AND fired_at < {{end:DateTime64(3, 'UTC')}} AND ifNull(resolved_at > {{start:DateTime64(3, 'UTC')}}, true)"""


class PastAlert(NamedTuple):
    """What a rule would have raised on imported or replayed rows. It is stored nowhere."""

    rule: str
    labels: Mapping[str, str]


def comparable(key: str) -> str:
    """Reports and rejections cut a long key at different lengths, so only its beginning can be compared."""
    kept = clip("x" * (KEY_LENGTH + 1), KEY_LENGTH).index("…")
    return f"if(lengthUTF8({key}) >= {KEY_LENGTH}, leftUTF8({key}, {kept}), {key})"


def alerted_keys_sql(reports: PolicyReports, past: Iterable[PastAlert]) -> str | None:
    """Rows of `alerted_key` and `rule`: keys made of such a name, and those of its bearer's refusals and failures.

    None if there can be none. Of very many `past` alerts, the first are taken.
    """
    parts = set(reports.terms.key_kind.split("+"))
    literals = _literals(past, reports.terms.service)
    if parts == {"global"} or not (literals or reports.store.value(f"SELECT count() {_NAMING}", reports.parameters)):
        return None
    named = f"SELECT field, name, toString(rule) AS rule {_NAMING}"
    if literals:
        named += f" UNION ALL SELECT alert.1, alert.2, alert.3 FROM (SELECT arrayJoin([{literals}]) AS alert)"
    # An attack on an account inflates that account's counter, and says nothing against its owner's other requests.
    fields = _FIELDS if "target" in parts else tuple(field for field in _FIELDS if field != "target")
    is_named = "field IN ('target', 'key')" if parts == {"target"} else f"field IN {fields}"
    sightings = [_sightings("rejections", "key", fields, "policy = {policy:String}")]
    if parts <= _KEY_PARTS.keys():  # A request is demand on every policy that it meets, whichever of them refuses it.
        key = " || '|' || ".join(_KEY_PARTS[part] for part in reports.terms.key_kind.split("+"))
        callers = tuple(field for field in fields if field != "key")
        sightings += [_sightings("rejections", key, callers), _sightings("attempts", key, callers, "NOT refunded")]
    return f"""
        WITH named AS ({named})
        SELECT {comparable("its_key")} AS alerted_key, min(rule) AS rule FROM (
            SELECT arrayJoin([name, 'user:' || name, 'client:' || name]) AS its_key, rule FROM named WHERE {is_named}
            UNION ALL
            SELECT its_key, rule FROM ({" UNION ALL ".join(sightings)}) AS seen JOIN named USING (field, name)
        ) GROUP BY alerted_key"""


def _sightings(table: str, key: str, fields: tuple[str, ...], condition: str = "true") -> str:
    """The key of each row in which one of the `fields` has a name from `named`, beside each field and its value."""
    is_named = " OR ".join(f"{field} IN (SELECT name FROM named WHERE field = '{field}')" for field in fields)
    return f"""
        SELECT its_key, pair.1 AS field, pair.2 AS name FROM (
            SELECT DISTINCT {key} AS its_key, {", ".join(fields)} FROM {table}
            WHERE {IN_RANGE} AND service = {{service:String}} AND {condition} AND ({is_named})
        ) ARRAY JOIN [{", ".join(f"('{field}', {field})" for field in fields)}] AS pair"""


def _literals(past: Iterable[PastAlert], service: str) -> str:
    names = {
        (field, name): alert.rule
        for alert in past
        for field, name in alert.labels.items()
        if field in _FIELDS and name and alert.labels.get("service", service) == service
    }
    listed, size = [], 0
    for (field, name), rule in names.items():
        listed.append(f"('{field}',{string_literal(name)},{string_literal(rule)})")
        if (size := size + len(listed[-1])) > _MOST_LITERAL_BYTES:
            break
    return ",".join(listed)
