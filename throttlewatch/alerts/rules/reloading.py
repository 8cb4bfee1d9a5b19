"""Follows edits to the rules file."""

from pathlib import Path

from throttlewatch.alerts.rules.loading import load_rules, rules_from
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.config.file_watch import FileWatch
from throttlewatch.config.yaml_file import ConfigError, YamlFile, read_yaml


class RulesInForce:
    """The rules of a file that may be edited meanwhile. While it is broken, the last good ones stay in force."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._watch = FileWatch(path) if path else None
        self.file, self.rules = self._load()
        self.error = ""

    def refresh(self) -> None:
        """A change is taken once two calls have found the file alike, so a half-written one is never used."""
        if self._watch and self._watch.changed():
            try:
                (self.file, self.rules), self.error = self._load(), ""
            except ConfigError as error:
                self.error = str(error)

    def _load(self) -> tuple[YamlFile | None, list[Rule]]:
        file = read_yaml(self.path) if self.path else None
        return file, rules_from(file) if file else load_rules()
