"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from throttlewatch.config.durations import parse_duration
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.state.people_records import AuditAction
from throttlewatch.state.records import spellings
from throttlewatch.state.settings import StateSettings
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS


def format_duration(length: int) -> str:
    """A number of milliseconds, as `parse_duration` reads it."""
    parts = []
    for unit, size in (("d", DAY_MS), ("h", HOUR_MS), ("m", MINUTE_MS)):
        count, length = divmod(length, size)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts) + (f"{length / SECOND_MS:g}s" if length or not parts else "")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_words(value: Any) -> list[Any]:
    return [str(item).lower() if isinstance(item, int) else item for item in as_list(value)]


def _is_http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


def _is_secret_http_url(url: SecretStr) -> SecretStr:
    try:
        _is_http_url(url.get_secret_value())
    except ValueError:  # The parser's own message may quote a password.
        raise ValueError("expected a URL that starts with http:// or https://") from None
    return url


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration, when_used="json")]
Words = Annotated[list[str], BeforeValidator(_as_words)]
HttpUrl = Annotated[str, AfterValidator(_is_http_url)]
SecretUrl = Annotated[SecretStr, AfterValidator(_is_secret_http_url)]
SEVERITIES = ("info", "warning", "critical")


class Receiver(BaseModel):
    """One destination. Exactly one of `webhook`, `apprise`, `alertmanager` and `syslog` is set."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    webhook: SecretUrl | None = None
    apprise: SecretStr | None = None
    alertmanager: SecretUrl | None = None
    syslog: str | None = None
    secret: SecretStr | None = None
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], SecretStr] = {}
    send_resolved: bool = True
    timeout: Annotated[Duration, Field(gt=0)] = 10 * SECOND_MS

    @property
    def is_pagerduty(self) -> bool:
        return bool(self.apprise and self.apprise.get_secret_value().strip().lower().startswith("pagerduty:"))

    @field_validator("syslog")
    @classmethod
    def _is_syslog_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("udp", "tcp", "tls") or not parts.hostname or parts.port == 0:
                raise ValueError("expected udp://host:514, tcp://host:514 or tls://host:6514")
        return url

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not re.fullmatch(r"[!-~][ -~]*", value.get_secret_value()):
                raise ValueError(f"the value of {name} must be one line of ASCII text, with no space in front")
        return headers

    @model_validator(mode="after")
    def _has_one_destination(self) -> Self:
        if sum(map(bool, (self.webhook, self.apprise, self.alertmanager, self.syslog))) != 1:
            raise ValueError("give exactly one of webhook, apprise, alertmanager and syslog")
        if self.secret and not self.webhook:
            raise ValueError("only a webhook is signed with a secret")
        if self.headers and not (self.webhook or self.alertmanager):
            raise ValueError("only a webhook or an alertmanager takes headers")
        return self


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


class AuditRoute(BaseModel):
    """Sends the audit's entries, or those of some `actions`, to the receivers in `to`."""

    model_config = ConfigDict(extra="forbid")

    to: Words = []
    actions: Annotated[list[AuditAction], BeforeValidator(as_list)] = []


class AlertSettings(StateSettings, OverrideSettings, BaseModel):
    receivers: dict[str, Receiver] = {}
    routes: list[Route] = []
    audit: AuditRoute = AuditRoute()
    rules: Path | None = None
    evaluate_every: Annotated[Duration, Field(ge=100, le=MINUTE_MS)] = Field("5s", validate_default=True)
    remind_every: Duration = Field("4h", validate_default=True)
    watchdog: SecretUrl | None = None
    public_url: HttpUrl = "http://127.0.0.1:8429"

    @field_validator("routes")
    @classmethod
    def _name_real_receivers(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        named = {name for route in routes for name in route.to}
        if unknown := sorted(named - info.data.get("receivers", dict.fromkeys(named)).keys()):
            raise ValueError(f"no receiver is named {unknown[0]}")
        return routes

    @field_validator("audit")
    @classmethod
    def _names_fit_receivers(cls, audit: AuditRoute, info: ValidationInfo) -> AuditRoute:
        for name in audit.to if "receivers" in info.data else ():
            if not (receiver := info.data["receivers"].get(name)):
                raise ValueError(f"no receiver is named {name}")
            if receiver.alertmanager or receiver.is_pagerduty:
                raise ValueError(f"{name} takes only alerts; send the audit to a webhook, to syslog or to a chat")
        return audit

    def receivers_for(self, labels: Mapping[str, str]) -> list[str]:
        """The first route that matches decides. An alert that none matches goes to every receiver."""
        for route in self.routes:
            if all(labels.get(name) in spellings(name, values) for name, values in route.match.items()):
                return list(dict.fromkeys(route.to))
        return list(self.receivers)
