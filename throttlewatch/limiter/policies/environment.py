"""Environment variables that override values of a policy file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from throttlewatch.config.yaml_file import KeyPath, YamlFile, parse_yaml
from throttlewatch.limiter.policies.values import merged

PREFIX = "THROTTLEWATCH_LIMITS__"


@dataclass(frozen=True)
class _Overridden(YamlFile):
    variables: Mapping[KeyPath, str]

    def place(self, keys: Sequence[str | int]) -> str:
        """Blame the variable for a value that it set, or for a section that only it brought about."""
        path = tuple(map(str, keys))
        for depth in range(len(path), 0, -1):
            section = path[:depth]
            for changed, variable in self.variables.items():
                if changed == section or (changed[:depth] == section and section not in self.lines):
                    return f"{variable}: {'.'.join(path)}"
        return super().place(keys)


def _normalized(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", key.lower())


def with_overrides(file: YamlFile, environ: Mapping[str, str]) -> YamlFile:
    """`THROTTLEWATCH_LIMITS__POLICIES__PUBLIC_API__LIMIT` sets `limit` of the policy `public-api`."""
    data, variables = file.data, {}
    for variable, text in sorted(environ.items()):
        if not variable.upper().startswith(PREFIX):
            continue
        path: list[str] = []
        section: Any = data
        for part in variable[len(PREFIX) :].split("__"):
            section = section if isinstance(section, dict) else {}
            path.append(next((key for key in section if _normalized(key) == _normalized(part)), part.lower()))
            section = section.get(path[-1])
        change: Any = text.strip() or None
        if text.lstrip().startswith(("[", "{")) and path[-1] != "regex":
            change = parse_yaml(f"value: {text}", variable).data["value"]
        for key in reversed(path):
            change = {key: change}
        data = merged(data, change)
        variables[tuple(path)] = variable
    return _Overridden(file.name, data, file.lines, variables)
