"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from throttlewatch.config.fields import Duration, HttpUrl, SecretUrl, Words, as_list
from throttlewatch.state.people_records import AuditAction
from throttlewatch.times import SECOND_MS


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
    def is_for_people(self) -> bool:
        """People are paged for incidents, where programs get every alert."""
        return bool(self.apprise)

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


class AuditRoute(BaseModel):
    """Sends the audit's entries, or those of some `actions`, to the receivers in `to`."""

    model_config = ConfigDict(extra="forbid")

    to: Words = []
    actions: Annotated[list[AuditAction], BeforeValidator(as_list)] = []


class NotifySettings(BaseModel):
    receivers: dict[str, Receiver] = {}
    audit: AuditRoute = AuditRoute()
    public_url: HttpUrl = "http://127.0.0.1:8429"

    @field_validator("audit")
    @classmethod
    def _names_fit_receivers(cls, audit: AuditRoute, info: ValidationInfo) -> AuditRoute:
        for name in audit.to if "receivers" in info.data else ():
            if not (receiver := info.data["receivers"].get(name)):
                raise ValueError(f"no receiver is named {name}")
            if receiver.alertmanager or receiver.is_pagerduty:
                raise ValueError(f"{name} takes only alerts; send the audit to a webhook, to syslog or to a chat")
        return audit
