"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from throttlewatch.config.fields import Duration, SecretUrl, Words
from throttlewatch.notify.settings import NotifySettings
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.state.records import matched_forms
from throttlewatch.state.settings import StateSettings
from throttlewatch.times import MINUTE_MS

SEVERITIES = ("info", "warning", "critical")


class Route(BaseModel):
    """Sends the alerts whose labels fit `match` to the receivers in `to`."""

    model_config = ConfigDict(extra="forbid")

    match: dict[str, Words] = {}
    to: Words

    @field_validator("match")
    @classmethod
    def _has_real_severities(cls, match: dict[str, list[str]]) -> dict[str, list[str]]:
        if "severity" in match:
            match["severity"] = [severity.lower() for severity in match["severity"]]
            if not set(match["severity"]) <= set(SEVERITIES):
                raise ValueError(f"severity is one of {', '.join(SEVERITIES)}")
        return match


class AlertSettings(StateSettings, OverrideSettings, NotifySettings, BaseModel):
    routes: list[Route] = []
    rules: Path | None = None
    evaluate_every: Annotated[Duration, Field(ge=100, le=MINUTE_MS)] = Field("5s", validate_default=True)
    remind_every: Duration = Field("4h", validate_default=True)
    watchdog: SecretUrl | None = None

    @field_validator("routes")
    @classmethod
    def _name_real_receivers(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        named = {name for route in routes for name in route.to}
        if unknown := sorted(named - info.data.get("receivers", dict.fromkeys(named)).keys()):
            raise ValueError(f"no receiver is named {unknown[0]}")
        return routes

    def receivers_for(self, labels: Mapping[str, str]) -> list[str]:
        """The first route that matches decides. An alert that none matches goes to every receiver.

        One about a quota is no fault, so it goes only where a route asks for it.
        """
        is_optional = labels.get("cause") == "quota"
        for route in self.routes:
            if is_optional and not route.match.keys() & {"rule", "cause", "severity", "customer"}:
                continue
            if all(labels.get(name) in matched_forms(name, values) for name, values in route.match.items()):
                return list(dict.fromkeys(route.to))
        return [] if is_optional else list(self.receivers)
