"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from throttlewatch.config.fields import Duration, HttpUrl, Words
from throttlewatch.times import MINUTE_MS


def is_protected(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" or parts.hostname in ("localhost", "127.0.0.1", "::1")


class Oidc(BaseModel):
    """An OpenID Connect provider. `roles` lists the groups that give each role."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True)

    issuer: HttpUrl
    client_id: Annotated[str, Field(min_length=1)]
    client_secret: SecretStr | None = None
    roles: dict[Literal["viewer", "responder", "admin"], Words]
    groups_claim: str = "groups"
    name_claim: str | None = None
    scopes: Words | None = None
    session_lasts: Annotated[Duration, Field(ge=MINUTE_MS)] = Field("12h", validate_default=True)

    @field_validator("issuer")
    @classmethod
    def _is_protected(cls, url: str) -> str:
        if not is_protected(url):
            raise ValueError("expected https://, since the client secret and people's identities travel there")
        return url.removesuffix("/.well-known/openid-configuration")

    @field_validator("roles")
    @classmethod
    def _admits_someone(cls, roles: dict[str, list[str]]) -> dict[str, list[str]]:
        if not any(roles.values()):
            raise ValueError("name the groups that may sign in, such as `admin: [sre]`")
        return roles

    def groups_of(self, role: str) -> list[str]:
        return next((groups for name, groups in self.roles.items() if name == role), [])


class PeopleSettings(BaseModel):
    oidc: Oidc | None = None
