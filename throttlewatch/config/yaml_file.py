"""Reads the YAML files that people write (policies, settings, rules), with errors that name the line and the key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from throttlewatch import ThrottlewatchError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str, ...]


class ConfigError(ThrottlewatchError):
    """A policy, settings or rules file cannot be used."""


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars: `off` and `no` are words, and `007`, `1:30` and dates are text."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]{0,29})",
    "float": r"[-+]?[0-9]*\.[0-9]+",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _loader, node: int(node.value))


@dataclass(frozen=True)
class YamlFile:
    """A file's top-level mapping, and the line on which each key stands."""

    name: str
    data: dict[str, Any]
    lines: Mapping[KeyPath, int]

    def place(self, keys: Sequence[str | int]) -> str:
        """`file:line: a.b.c`, with the line of the nearest key that the file has."""
        path = tuple(map(str, keys))
        line = next((self.lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.lines), None)
        place = f"{self.name}:{line}" if line else self.name
        return f"{place}: {'.'.join(path)}" if path else place

    def explain(self, error: ValidationError) -> ConfigError:
        """One line for each problem. Values are left out, because they may be secrets."""
        causes = {"extra_forbidden": "unknown key", "missing": "this key is required"}
        return ConfigError(
            "\n".join(
                f"{self.place(item['loc'])}: {causes.get(item['type'], item['msg'].removeprefix('Value error, '))}"
                for item in error.errors()
            )
        )

    def validate(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise self.explain(error) from None


def read_yaml(path: str | Path) -> YamlFile:
    """Raises `ConfigError` for a file that is unreadable, malformed, too large or has a repeated key."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of 1 MiB")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, name: str) -> YamlFile:
    lines: dict[KeyPath, int] = {}
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is not None:
            _index(root, (), lines, name)
        data = loader.construct_document(root) if root is not None else None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = "indent with spaces, not tabs" if r"'\t'" in str(error.problem) else error.problem
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            cause = f"{cause}; the file has no-break spaces (U+00A0), which YAML does not take for spaces"
        raise ConfigError(f"{name}{line}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{name}: not UTF-8 text: {error.reason} at position {error.position}") from None
    except RecursionError:
        raise ConfigError(f"{name}: nested more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise ConfigError(f"{name}: a value does not fit its `!!` tag") from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{name}:1: expected `key: value` lines at the top level")
    return YamlFile(name, data or {}, lines)


def _index(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], name: str) -> None:
    """Record each key's line. Aliases are followed, so the limits hold for the expanded document."""
    if len(path) > MAX_DEPTH:
        raise ConfigError(f"{name}:{node.start_mark.line + 1}: nested more than {MAX_DEPTH} deep")
    if len(lines) > MAX_VALUES:
        raise ConfigError(f"{name}: more than {MAX_VALUES:,} values")
    if isinstance(node, yaml.ScalarNode) and not node.style:
        node.value = node.value.strip("\xa0 ")  # A no-break space from a web page would be part of the name, unseen.
    elif isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            lines[(*path, str(position))] = item.start_mark.line + 1
            _index(item, (*path, str(position)), lines, name)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{name}:{line}: a key must be plain text; put quotes around values with braces")
            if key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"
            child = (*path, key.value)
            if child in lines:
                raise ConfigError(f"{name}:{line}: {'.'.join(child)}: repeats the key on line {lines[child]}")
            lines[child] = line
            _index(value, child, lines, name)
