"""Follows edits to the rules file."""

from pathlib import Path

from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.config.file_watch import FileWatch
from throttlewatch.config.yaml_file import ConfigError


class RulesInForce:
    """The rules of a file that may be edited meanwhile. While it is broken, the last good ones stay in force."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._watch = FileWatch(path) if path else None
        self.rules = load_rules(path)
        self.error = ""

    def refresh(self) -> None:
        """A change is taken once two calls have found the file alike, so a half-written one is never used."""
        if self._watch and self._watch.changed():
            try:
                self.rules, self.error = load_rules(self._path), ""
            except ConfigError as error:
                self.error = str(error)
