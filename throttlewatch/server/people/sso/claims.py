"""Checks what the provider signed, and reads a person from the claims."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import BadSignatureError, ClaimError, JoseError
from joserfc.jwk import KeySet, OctKey

from throttlewatch.events import clip
from throttlewatch.server.people.settings import Oidc
from throttlewatch.server.people.sso.calls import SignInFailed, ask, decoded
from throttlewatch.server.people.sso.metadata import ProviderMetadata

_LEEWAY_SECONDS = 120
_NAME_CLAIMS = ("email", "preferred_username", "sub")

Claims = Mapping[str, Any]


@dataclass(frozen=True)
class OidcUser:
    name: str
    subject: str
    groups: list[str]
    why_no_groups: str


class TokenVerifier:
    """For one sign-in, so the provider's keys are never stale."""

    def __init__(self, settings: Oidc, metadata: ProviderMetadata) -> None:
        self._settings, self._metadata = settings, metadata

    def id_claims(self, id_token: str, nonce: str, access_token: str) -> Claims:
        token = self.signed("ID token", id_token)
        expected = {"nonce": nonce, "client_id": self._settings.client_id, "access_token": access_token}
        try:
            CodeIDToken(token.claims, token.header, None, expected).validate(int(time.time()), _LEEWAY_SECONDS)
        except ClaimError as error:
            if error.claim in ("exp", "iat", "nbf") and isinstance(issued := token.claims.get("iat"), int | float):
                raise SignInFailed(
                    f"the ID token is not valid now. It was issued {issued - time.time():+.0f} s from this server's "
                    "time, so check both clocks"
                ) from None
            raise SignInFailed(f"the ID token's `{error.claim}` is missing, or is not for this sign-in") from None
        return token.claims

    def signed(self, what: str, text: str) -> jwt.Token:
        if text.count(".") == 4:
            raise SignInFailed(f"the {what} is encrypted. Turn that off for this client at the provider")
        try:
            algorithm = jws.extract_compact(text.encode()).headers()["alg"]
            if algorithm not in (offered := self._metadata.algorithms()):
                raise SignInFailed(f"the {what} is signed with {algorithm}, which the provider's metadata rules out")
            registry = jws.JWSRegistry(algorithms=offered, strict_check_header=False)
            key = self._secret(what, algorithm) if algorithm.startswith("HS") else self._public_keys
            token = jwt.decode(text, key, registry=registry)
        except BadSignatureError:
            raise SignInFailed(f"the {what}'s signature does not match the provider's key") from None
        except (JoseError, ValueError, KeyError, TypeError) as error:
            raise SignInFailed(f"the {what} cannot be verified: {clip(str(error))}") from None
        if (issuer := token.claims.get("iss")) != self._metadata.issuer:
            raise SignInFailed(f"the {what} is from {issuer}, and the provider's metadata says {self._metadata.issuer}")
        return token

    def _secret(self, what: str, algorithm: str) -> OctKey:
        if not self._settings.client_secret:
            raise SignInFailed(f"the {what} is signed with {algorithm}, which needs oidc.client_secret. Or use RS256")
        return OctKey.import_key(self._settings.client_secret.get_secret_value())

    @cached_property
    def _public_keys(self) -> KeySet:
        if not self._metadata.jwks_uri:
            raise SignInFailed("the provider's metadata has no jwks_uri")
        keys: Any = decoded(ask(self._metadata.jwks_uri), dict)
        return KeySet.import_key_set(keys)


def claim(claims: Claims, name: str) -> Any:
    """By its whole name, which may be a URL, or else by a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return claim(claims[outer], inner) if isinstance(claims.get(outer), dict) else None


def user_of(settings: Oidc, claims: Claims, groups: Any, userinfo_failure: str) -> OidcUser:
    sent = clip(", ".join(sorted(claims.keys() - {*CodeIDToken.REGISTERED_CLAIMS, "sid", "jti"} | {"sub"})), 500)
    sent = f"It sent the claims {sent}" + (userinfo_failure and f", and userinfo failed: {userinfo_failure}")
    if claims.get("email_verified") in (False, "false"):  # Anyone could have typed it.
        claims = {name: value for name, value in claims.items() if name != "email"}
        sent = f"The e-mail address is unverified. {sent}"
    candidates = [settings.name_claim] if settings.name_claim else _NAME_CLAIMS
    if not (name := next(filter(None, (claim(claims, candidate) for candidate in candidates)), None)):
        raise SignInFailed(f"the provider sent no `{settings.name_claim}`, which oidc.name_claim names. {sent}")
    if claims.get("hasgroups") or claim(claims, f"_claim_names.{settings.groups_claim}"):
        why = (
            "the provider left out your groups, as Entra ID does when there are over 200. An admin can have it send "
            "only the groups assigned to this application, or use app roles with `groups_claim: roles`"
        )
    else:
        why = (
            f"the provider sent no groups as `{settings.groups_claim}`. {sent}. An admin can have it send them, or set "
            "`oidc.groups_claim` or `oidc.scopes`"
        )
    listed = groups if isinstance(groups, list | dict) else [groups] if groups else []
    return OidcUser(clip(str(name)), clip(claims["sub"]), [str(group) for group in listed], "" if listed else why)
