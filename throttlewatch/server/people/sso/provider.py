"""The two exchanges of a sign-in: before the browser goes to the provider, and after it comes back."""

import logging
import math
import secrets
import time
from contextlib import suppress
from typing import Any

import msgspec
import requests
from authlib.common.urls import add_params_to_uri
from authlib.integrations.requests_client import OAuth2Auth, OAuth2Session
from authlib.oauth2.rfc7523 import ClientSecretJWT
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from throttlewatch.server.people.settings import Oidc
from throttlewatch.server.people.sso.calls import ProviderRefusal, SignInFailed, ask, decoded
from throttlewatch.server.people.sso.claims import Claims, OidcUser, TokenVerifier, claim, user_of
from throttlewatch.server.people.sso.metadata import ProviderMetadata, discover

log = logging.getLogger("throttlewatch")

_METADATA_SECONDS = 60


class Challenge(msgspec.Struct):
    """What the browser that began a sign-in keeps, to prove on its return that it is the same."""

    page: str
    state: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    nonce: str = msgspec.field(default_factory=secrets.token_urlsafe)
    code_verifier: str = msgspec.field(default_factory=secrets.token_urlsafe)
    scopes: list[str] = []


class _IssuedTokens(msgspec.Struct):
    id_token: str
    access_token: str = ""


class _PushedRequest(msgspec.Struct):
    request_uri: str


class Provider:
    """It is first asked when someone signs in, so the server starts, and tokens work, during its outage."""

    def __init__(self, settings: Oidc, redirect_uri: str) -> None:
        self._settings, self._redirect_uri = settings, redirect_uri
        self._secret = settings.client_secret.get_secret_value() if settings.client_secret else ""
        self._discovered: ProviderMetadata | None = None
        self._discovered_at = -math.inf
        self._accepted_method = ""

    def begin(self, page: str, scopes: list[str] | None = None) -> tuple[str, Challenge]:
        """Where to send the browser, and what it must bring back."""
        metadata = self._metadata()
        scopes = scopes or [*dict.fromkeys(["openid", *(self._settings.scopes or metadata.default_scopes())])]
        challenge, client = Challenge(page, scopes=scopes), {"client_id": self._settings.client_id}
        request = {"response_type": "code", "redirect_uri": self._redirect_uri, "scope": " ".join(scopes)}
        request |= {"state": challenge.state, "nonce": challenge.nonce}
        if (mode := metadata.response_mode()) != "query":
            request["response_mode"] = mode
        if method := metadata.challenge_method():
            proof = create_s256_code_challenge(challenge.code_verifier) if method == "S256" else challenge.code_verifier
            request |= {"code_challenge": proof, "code_challenge_method": method}
        if metadata.require_pushed_authorization_requests and (url := metadata.pushed_authorization_request_endpoint):
            try:
                pushed = self._post(metadata, url, request)
            except ProviderRefusal as refusal:
                return self.begin_again(challenge, refusal)
            request = {"request_uri": decoded(pushed, _PushedRequest).request_uri}
        return add_params_to_uri(metadata.authorization_endpoint, client | request), challenge

    def begin_again(self, refused: Challenge, refusal: ProviderRefusal) -> tuple[str, Challenge]:
        """Keycloak lists a `groups` scope that any client has, and refuses it to the other clients."""
        if refusal.code != "invalid_scope":
            raise refusal
        if self._settings.scopes or "groups" not in refused.scopes:
            asked = ", ".join(refused.scopes)
            raise SignInFailed(f"{refusal}. Allow this client the scopes {asked}, or set oidc.scopes")
        return self.begin(refused.page, [scope for scope in refused.scopes if scope != "groups"])

    def finish(self, code: str, challenge: Challenge) -> OidcUser:
        settings, metadata = self._settings, self._metadata()
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": self._redirect_uri}
        if metadata.challenge_method():
            form["code_verifier"] = challenge.code_verifier
        tokens = decoded(self._post(metadata, metadata.token_endpoint, form), _IssuedTokens)
        verifier, failure = TokenVerifier(settings, metadata), ""
        claims = verifier.id_claims(tokens.id_token, challenge.nonce, tokens.access_token)
        wanted = settings.groups_claim, settings.name_claim or "email"
        if metadata.userinfo_endpoint and not all(claim(claims, name) for name in wanted):
            try:
                claims = {**_userinfo(metadata.userinfo_endpoint, tokens, verifier, claims["sub"]), **claims}
            except SignInFailed as error:
                log.warning("single sign-on goes on without userinfo: %s", failure := str(error))
        if not (groups := claim(claims, settings.groups_claim)):
            with suppress(SignInFailed):  # Keycloak has roles only there. Other providers' are not for us to read.
                groups = claim(verifier.signed("access token", tokens.access_token).claims, settings.groups_claim)
        return user_of(settings, claims, groups, failure)

    def _metadata(self) -> ProviderMetadata:
        if not self._discovered or time.monotonic() - self._discovered_at > _METADATA_SECONDS:
            self._discovered, self._discovered_at = discover(self._settings.issuer), time.monotonic()
        return self._discovered

    def _post(self, metadata: ProviderMetadata, url: str, form: dict[str, str]) -> requests.Response:
        """As the client, in each way that the provider offers until it accepts one."""
        methods, refusals = metadata.secret_methods() if self._secret else ["none"], []
        for method in sorted(methods, key=lambda each: each != self._accepted_method):
            signer: Any = ClientSecretJWT(url, expires_in=60) if method == ClientSecretJWT.name else method
            # Only these two methods leave the client's id out of the form, and a pushed request must have it.
            named = form | {"client_id": self._settings.client_id} if method.endswith(("basic", "jwt")) else form
            try:
                response = ask(url, named, OAuth2Session(self._settings.client_id, self._secret).client_auth(signer))
            except ProviderRefusal as refusal:
                if not refusal.is_of_client:
                    raise
                refusals.append(refusal)
            else:
                self._accepted_method = method
                return response
        advice = "oidc.client_secret" if self._secret else "set oidc.client_secret unless the client is public"
        raise SignInFailed(f"{refusals[0]}. Check oidc.client_id, and {advice}")


def _userinfo(url: str, tokens: _IssuedTokens, verifier: TokenVerifier, subject: str) -> Claims:
    response = ask(url, auth=OAuth2Auth({"access_token": tokens.access_token, "token_type": "Bearer"}))
    if response.headers.get("Content-Type", "").lower().startswith("application/jwt"):
        claims = verifier.signed("answer", response.text).claims
    else:
        claims = decoded(response, dict)
    if claims.get("sub") != subject:
        raise SignInFailed("it is about another person")
    return claims
