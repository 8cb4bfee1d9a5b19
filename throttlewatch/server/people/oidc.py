"""Single sign-on: OpenID Connect's authorization code flow with PKCE. Authlib makes and checks the messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.requests_client import OAuth2Session

from throttlewatch import ThrottlewatchError
from throttlewatch.events import clip
from throttlewatch.server.people.settings import Oidc
from throttlewatch.state.people_records import ROLES, Role

_TIMEOUT_SECONDS = 10
_NAME_CLAIMS = ("email", "preferred_username", "sub")


class SignInFailed(ThrottlewatchError):
    """The provider is unavailable, or its answer cannot be trusted."""


class Challenge(msgspec.Struct):
    """What the browser that began a sign-in keeps, to prove on its return that it is the same."""

    state: str
    nonce: str
    code_verifier: str
    page: str


@dataclass(frozen=True)
class OidcUser:
    name: str
    subject: str
    groups: list[str]


class _Client(OAuth2Mixin[requests.Response], OpenIDMixin, BaseApp[requests.Response]):
    client_cls = OAuth2Session


class Provider:
    """It is first asked when someone signs in, so the server starts, and tokens work, during its outage."""

    def __init__(self, settings: Oidc, redirect_uri: str) -> None:
        self.settings, self._redirect_uri = settings, redirect_uri
        self._client = _Client(
            FrameworkIntegration("oidc"),
            client_id=settings.client_id,
            client_secret=settings.client_secret.get_secret_value() if settings.client_secret else None,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "default_timeout": _TIMEOUT_SECONDS},
        )

    def begin(self, page: str) -> tuple[str, Challenge]:
        """Where to send the browser, and what it must bring back."""
        with self._asking():
            # Some providers send groups only under that scope, and the others refuse a scope that they do not know.
            offered = {"groups"} & {*self._client.load_server_metadata().get("scopes_supported", ())}
            scopes = dict.fromkeys(["openid", *(self.settings.scopes or ["email", "profile", *offered])])
            made = self._client.create_authorization_url(self._redirect_uri, scope=" ".join(scopes))
        return made["url"], Challenge(made["state"], made["nonce"], made["code_verifier"], page)

    def finish(self, code: str, challenge: Challenge) -> OidcUser:
        with self._asking():
            token = self._client.fetch_access_token(
                self._redirect_uri, code=code, code_verifier=challenge.code_verifier
            )
            claims = token["userinfo"] = self._client.parse_id_token(token, challenge.nonce)
            if claims is None:
                raise SignInFailed("the provider sent no ID token")
            wanted = (self.settings.groups_claim, self.settings.name_claim or "email")
            if not all(_claim(claims, name) for name in wanted) and "userinfo_endpoint" in self._client.server_metadata:
                return self._identity({**self._client.userinfo(token=token), **claims})
        return self._identity(claims)

    def grant(self, groups: list[str]) -> tuple[Role, str] | None:
        """The highest role that one of these groups gives, and that group."""
        given = ((role, group) for role in reversed(ROLES) for group in self.settings.groups_of(role))
        return next(((role, group) for role, group in given if group in groups), None)

    def _identity(self, claims: Mapping[str, Any]) -> OidcUser:
        if claims.get("email_verified") in (False, "false"):  # Anyone could have typed it.
            claims = {name: value for name, value in claims.items() if name != "email"}
        candidates = [self.settings.name_claim] if self.settings.name_claim else _NAME_CLAIMS
        name = next(filter(None, (_claim(claims, candidate) for candidate in candidates)), None)
        if not name:
            raise SignInFailed(f"the provider sent no `{self.settings.name_claim}` claim; check oidc.name_claim")
        groups = _claim(claims, self.settings.groups_claim) or []
        listed = groups if isinstance(groups, list | dict) else [groups]
        return OidcUser(clip(str(name)), clip(str(claims["sub"])), [str(group) for group in listed])

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A library's message may quote a request, and with it a code or a secret."""
        try:
            yield
        except AuthlibBaseError as error:
            raise SignInFailed(f"the exchange with the provider failed: {error}") from None
        except requests.HTTPError as error:
            raise SignInFailed(f"{self.settings.issuer} answered {error.response.status_code}") from None
        except requests.exceptions.SSLError:
            raise SignInFailed(f"the certificate of {self.settings.issuer} is not trusted") from None
        except (requests.ConnectionError, requests.Timeout):
            raise SignInFailed(f"{self.settings.issuer} does not answer") from None
        except (requests.RequestException, RuntimeError, ValueError, KeyError, TypeError):
            raise SignInFailed(f"{self.settings.issuer} does not answer as an OpenID Connect provider") from None


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """By its whole name, which may be a URL, or else by a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return _claim(claims[outer], inner) if isinstance(claims.get(outer), dict) else None
