"""A draft: changes to the rules file that are tried before they are made."""

import re
from dataclasses import dataclass, replace
from typing import Any

import yaml

from throttlewatch.alerts.rules.kinds import Rule, SqlRule
from throttlewatch.alerts.rules.loading import entries_of, rules_from
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.measures import sql_values
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.user_sql.guard import QueryRefused
from throttlewatch.config.yaml_file import ConfigError, YamlFile, parse_yaml

_NAME = "the draft"


@dataclass(frozen=True)
class Draft:
    rules: list[Rule]
    """All that would be in force."""
    entries: dict[str, dict[str, Any]]
    """What the rules file would say about each rule that the draft names."""

    @property
    def yaml(self) -> str:
        return yaml.safe_dump({"rules": self.entries}, sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_draft(text: str, in_force: YamlFile | None, store: EventStore) -> Draft:
    """The draft changes the keys that it gives, unless it says what kind a rule is. Raises `ConfigError`."""
    file = _under_rules(parse_yaml(text.encode(), _NAME))
    own = entries_of(in_force) if in_force else {}
    entries = {
        name: entry if entry.keys() & {"kind", "extends"} else own.get(name, {}) | entry
        for name, entry in entries_of(file).items()
    }
    rules = rules_from(replace(file, data={"rules": own | entries}))
    for rule in rules:
        if isinstance(rule, SqlRule) and rule.name in entries:
            try:
                sql_values(store, rule.sql, EVERY_ORIGIN, 0, 0)
            except QueryRefused as error:
                raise ConfigError(f"{file.place(['rules', rule.name, 'sql'])}: {error}") from None
    return Draft(rules, entries)


def line_of(error: ConfigError) -> int | None:
    """The line of the draft on which its first mistake stands."""
    place = re.match(rf"{_NAME}:([0-9]+):", str(error))
    return int(place[1]) if place else None


def _under_rules(file: YamlFile) -> YamlFile:
    """A draft may leave out the line `rules:`."""
    if "rules" in file.data:
        return file
    return YamlFile(file.name, {"rules": file.data}, {("rules", *keys): line for keys, line in file.lines.items()})
