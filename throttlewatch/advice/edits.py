"""Advice as an edit of the policy file. No I/O.

A report has a policy's values and not its text. So the edit is the whole policy, to put in place of the old one,
however that is laid out. Under a profile, or with no report, it is only the keys to set.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import yaml

from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import merged

_FIRST = ("manual", "match", "key", "unit", "algorithm")


@dataclass(frozen=True)
class Edit:
    diff: str = ""
    replacement: str = ""
    """The new policy, indented as in the manual."""
    one_line: str = ""
    """The same, which fits any indentation."""


def edit_of(file: LimiterConfig | None, policy: str, changes: Mapping[str, Any]) -> Edit:
    today = file.policies[policy].model_dump(mode="json", exclude_defaults=True) if file else {}
    today = {key: today[key] for key in (*_FIRST, *today) if key in today}
    new = merged(today, changes)
    if not file or file.profile:
        place = f"profiles.{file.profile}.policies.{policy}" if file else f"policies.{policy}"
        lines = [f"+    {_line(key, new[key])}" for key in changes]
        return Edit(_text(f"@@ {place}: set these keys, and keep any others @@", *lines))
    name = _line(policy, {}).removesuffix(" {}")
    lines = [f"@@ policies.{policy}: replace the whole policy @@", f"   {name}"]
    for key, value in new.items():
        lines += [f"-    {_line(key, today[key])}"] if today.get(key, value) != value else []
        lines.append(f"{' ' if today.get(key) == value else '+'}    {_line(key, value)}")
    return Edit(_text(*lines), _text(*(line[1:] for line in lines[1:] if line[0] != "-")), _line(policy, new))


def _text(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)


def _line(key: str, value: Any) -> str:
    text = yaml.safe_dump({key: _plain(key, value)}, default_flow_style=True, sort_keys=False, width=inf)
    return text.strip()[1:-1]


def _plain(key: str, value: Any) -> Any:
    """As people write it."""
    if isinstance(value, dict):
        return {name: _plain(name, each) for name, each in value.items()}
    if key == "key" and isinstance(value, list) and len(value) == 1:
        return value[0]
    return int(value) if key == "limit" and str(value).isdecimal() else value
