"""A fault in the pipeline itself, named by the rule, has lasted for a window."""

from collections.abc import Collection
from typing import Literal

from throttlewatch.alerts.rules.fields import Values
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.config.durations import format_duration
from throttlewatch.health.checks import CHECKS
from throttlewatch.state.records import Labels


class HealthRule(Rule):
    shipped_only, keeps_peak = True, False
    stage = 3

    kind: Literal["health"]
    exclude: dict[Literal["service", "receiver"], Values] = {}

    @property
    def condition(self) -> str:
        return f"the fault lasts {format_duration(self.window)}" if self.window else "the fault is seen"

    @property
    def measure_digest(self) -> str:
        return self.kind

    def possible_labels(self, asked: Collection[str]) -> Collection[str]:
        return CHECKS[self.name].labels

    def excludes(self, labels: Labels) -> bool:
        return any(dict(labels).get(name) in values for name, values in self.exclude.items())
