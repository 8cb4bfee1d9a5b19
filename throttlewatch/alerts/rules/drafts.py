"""Tries rules on a store: those of a file, and a draft of changes to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from throttlewatch.alerts.rules.loading import entries_of, rules_from
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.engine.store import EventStore, StoreError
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
        if rule.name in entries:
            try:
                rule.check(ScanContext(store, EVERY_ORIGIN))
            except QueryRefused as error:
                raise ConfigError(f"{file.place(['rules', rule.name, 'sql'])}: {error}") from None
    return Draft(rules, entries)


def check_queries(store: EventStore, rules: Sequence[Rule], file: Path | None) -> None:
    """Raise `ConfigError` for a SQL rule whose query is wrong."""
    for rule in rules:
        try:
            rule.check(ScanContext(store, ["live"]))
        except QueryRefused as error:
            raise ConfigError(f"{file}: rules.{rule.name}.sql: {error}") from None
        except StoreError:  # Evaluation will report that the store is unavailable.
            return


def line_of(error: ConfigError) -> int | None:
    """The line of the draft on which its first mistake stands."""
    place = re.match(rf"{_NAME}:([0-9]+):", str(error))
    return int(place[1]) if place else None


def _under_rules(file: YamlFile) -> YamlFile:
    """A draft may leave out the line `rules:`."""
    if "rules" in file.data:
        return file
    return YamlFile(file.name, {"rules": file.data}, {("rules", *keys): line for keys, line in file.lines.items()})
