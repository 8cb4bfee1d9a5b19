"""Reads the shipped rules, and the file that changes them or adds to them."""

import functools
import importlib
import json
import pkgutil
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from throttlewatch.alerts.rules import kinds
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.config.yaml_file import ConfigError, YamlFile, parse_yaml, read_yaml
from throttlewatch.health import checks

MAX_RULES = 500


def _find_kinds() -> Iterator[tuple[str, type[Rule]]]:
    for module in pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}."):
        for one in vars(importlib.import_module(module.name)).values():
            if isinstance(one, type) and issubclass(one, Rule) and "kind" in one.model_fields:
                yield get_args(one.model_fields["kind"].annotation)[0], one


KINDS = dict(_find_kinds())


class _RulesFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rules: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")], dict[str, Any]] | None = None


def load_rules(path: Path | None = None) -> list[Rule]:
    """The enabled rules: the shipped ones as the file at `path` changes them, and its own. Raises `ConfigError`."""
    return rules_from(read_yaml(path) if path else _shipped())


def rules_from(file: YamlFile) -> list[Rule]:
    """Like `load_rules`. A rule comes after those whose alerts it `needs`."""
    shipped = _shipped().data["rules"] | checks.shipped_rules()
    own = entries_of(file)
    if len(own) > MAX_RULES:
        raise ConfigError(f"{file.place(['rules'])}: more than the limit of {MAX_RULES} rules")
    written = {name: _merge(shipped.get(name, {}), own.get(name, {})) for name in shipped | own}
    rules = {name: _build(name, written, file) for name in written}
    for rule in rules.values():
        if rule.shipped_only and shipped.get(rule.name, {}).get("kind") != rule.kind:
            raise ConfigError(f"{file.place(['rules', rule.name])}: {rule.kind} rules can be changed, but not added")
        if wrong := rule.wrong_reference(rules, own.get(rule.name, {})):
            raise ConfigError(f"{file.place(['rules', rule.name, wrong[0]])}: {wrong[1]}")
    enabled = (rule for rule in rules.values() if rule.enabled)
    return sorted(enabled, key=lambda rule: (rule.stage, bool(rule.needs)))


def rule_from_json(definition: str) -> Rule:
    """The rule whose `model_dump_json` this is."""
    fields = json.loads(definition)
    return KINDS[fields["kind"]].model_validate(fields)


def entries_of(file: YamlFile) -> dict[str, dict[str, Any]]:
    """What the file says about each rule that it names."""
    return file.validate(_RulesFile).rules or {}


def _merge(shipped: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A file may have had a whole rule of its own by the name of a later kind's before that was shipped."""
    is_whole = own.keys() & {"extends", "sql"} or str(own.get("kind", "")).lower() in ("ratio", "count")
    return own if is_whole and shipped.get("kind") in ("surge", "takeover", "quota") else shipped | own


@functools.cache
def _shipped() -> YamlFile:
    return parse_yaml((files(__package__) / "shipped_rules.yaml").read_bytes(), "the shipped rules")


def _build(name: str, written: dict[str, dict[str, Any]], file: YamlFile) -> Rule:
    fields, lineage = dict(written[name]), [name]
    while parent := fields.pop("extends", None):
        if not isinstance(parent, str) or parent not in written or parent in lineage:
            place = file.place(["rules", lineage[-1], "extends"])
            raise ConfigError(f"{place}: expected the name of another rule, which does not extend this one")
        lineage.append(parent)
        inherited = {
            key: value for key, value in written[parent].items() if key not in ("enabled", "exclude", "action")
        }
        fields = inherited | fields
    kind = str(fields.get("kind", "sql" if "sql" in fields else "")).lower()
    if kind not in KINDS:
        place = file.place(["rules", name, "kind"])
        *others, last = (name for name, one in KINDS.items() if not one.shipped_only)
        raise ConfigError(f"{place}: expected {', '.join(others)} or {last}; only a shipped rule needs no kind")
    try:
        return KINDS[kind].model_validate(fields | {"name": name, "kind": kind})
    except ValidationError as error:
        problems: list[Any] = [
            {**problem, "loc": ("rules", name, *(key for key in problem["loc"] if key != "[key]"))}
            for problem in error.errors()
        ]
        raise file.explain(ValidationError.from_exception_data(name, problems)) from None
