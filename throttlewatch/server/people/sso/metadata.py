"""What a provider says that it supports, and what we choose from that."""

import msgspec

from throttlewatch.server.people.settings import is_protected
from throttlewatch.server.people.sso.calls import SignInFailed, ask, decoded

_SECRET_METHODS = ("client_secret_basic", "client_secret_post", "client_secret_jwt")


class ProviderMetadata(msgspec.Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str | None = None
    userinfo_endpoint: str | None = None
    pushed_authorization_request_endpoint: str | None = None
    require_pushed_authorization_requests: bool | None = None
    require_signed_request_object: bool | None = None
    scopes_supported: list[str] | None = None
    response_types_supported: list[str] | None = None
    response_modes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    id_token_signing_alg_values_supported: list[str] | None = None
    userinfo_signing_alg_values_supported: list[str] | None = None

    def default_scopes(self) -> list[str]:
        """Some providers send groups only under that scope, and others refuse a scope that they do not know."""
        return _offered(["email", "profile", "groups"], self.scopes_supported or ["email", "profile"])

    def challenge_method(self) -> str | None:
        """Some that list none, such as Entra ID, have PKCE all the same. The rest ignore it."""
        return next(iter(_offered(["S256", "plain"], self.code_challenge_methods_supported or ["S256"])), None)

    def response_mode(self) -> str:
        return _required("response mode", ["query", "form_post"], self.response_modes_supported)[0]

    def secret_methods(self) -> list[str]:
        """The ways to send the client's secret. The metadata does not say which of them our client must use."""
        offered = self.token_endpoint_auth_methods_supported or list(_SECRET_METHODS[:2])
        return _offered([*_SECRET_METHODS], offered) or _required("client authentication", ["none"], offered)

    def algorithms(self) -> list[str]:
        """For signatures."""
        of_id_tokens = self.id_token_signing_alg_values_supported or ["RS256"]
        return [each for each in of_id_tokens + (self.userinfo_signing_alg_values_supported or []) if each != "none"]


def discover(issuer: str) -> ProviderMetadata:
    found = decoded(ask(f"{issuer.rstrip('/')}/.well-known/openid-configuration"), ProviderMetadata)
    if "{tenantid}" in found.issuer:
        raise SignInFailed(
            f"{issuer} stands for every tenant of Entra ID. In oidc.issuer, put your tenant's ID in place of "
            "`common` or `organizations`"
        )
    for url in (
        found.token_endpoint,
        found.jwks_uri,
        found.userinfo_endpoint,
        found.pushed_authorization_request_endpoint,
    ):
        if url and not is_protected(url):
            raise SignInFailed(f"the provider's metadata names {url}, which is not https://. Correct its public URL")
    if found.require_signed_request_object:
        raise SignInFailed("the provider requires signed request objects, which Throttlewatch does not send")
    _required("response type", ["code"], found.response_types_supported)
    return found


def _offered(ours: list[str], theirs: list[str]) -> list[str]:
    return [each for each in ours if each in theirs]


def _required(what: str, ours: list[str], theirs: list[str] | None) -> list[str]:
    if not (both := _offered(ours, theirs or ours)):
        raise SignInFailed(f"the provider offers only the {what} {', '.join(theirs or [])}, and none that we support")
    return both
