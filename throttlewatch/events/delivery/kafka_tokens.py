"""Where the tokens for Kafka's OAUTHBEARER come from: an OAuth token endpoint, a file, or AWS IAM."""

import base64
import http.client
import math
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote_plus, urlencode, urlsplit

import msgspec

from throttlewatch import deadlines

_TIMEOUT_SECONDS, _AWS_TIMEOUT_SECONDS = 4, 20
_RETRY_SECONDS = 2
_MAX_ANSWER_BYTES = 2**20


class Token(NamedTuple):
    text: str
    lifetime_seconds: float


class TokenError(Exception):
    """Its text names the cause, and no secret."""


class _Granted(msgspec.Struct):
    access_token: str
    expires_in: float = 60


class _OAuthError(msgspec.Struct):
    error: str


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The secret is for the address that was configured, and no other."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class _WatchedHandler(urllib.request.HTTPSHandler, urllib.request.HTTPHandler):
    """Its connections are shut down at the deadline."""

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        class Watched(http_class):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                deadlines.watch(self.sock)

        return super().do_open(Watched, req, **options)


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class ClientCredentials:
    """OAuth's client credentials grant. `cafile` is trusted beside the system's authorities."""

    url: str
    client_id: str
    secret: str = field(repr=False)
    parameters: dict[str, str]
    cafile: str | None

    def __call__(self) -> Token:
        try:
            return deadlines.within(_TIMEOUT_SECONDS, self._fetch)
        except TimeoutError:
            raise TokenError(f"oauth_token_url did not finish within {_TIMEOUT_SECONDS} s") from None

    def _fetch(self) -> Token:
        basic = base64.b64encode(f"{quote_plus(self.client_id)}:{quote_plus(self.secret)}".encode()).decode()
        form = urlencode({"grant_type": "client_credentials", **self.parameters}).encode()
        headers = {"Authorization": f"Basic {basic}", "Accept": "application/json"}
        try:
            with self._opener().open(urllib.request.Request(self.url, form, headers), None, _TIMEOUT_SECONDS) as answer:
                granted = msgspec.json.decode(answer.read(_MAX_ANSWER_BYTES), type=_Granted, strict=False)
        except urllib.error.HTTPError as error:
            cause = ""
            with error, suppress(msgspec.DecodeError, OSError):
                cause = f" ({msgspec.json.decode(error.read(_MAX_ANSWER_BYTES), type=_OAuthError).error[:60]})"
            raise TokenError(
                f"oauth_token_url answered {error.code}{cause}: check it, the client's id and secret, and the scope"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise TokenError(f"cannot reach oauth_token_url: {getattr(error, 'reason', error)}") from None
        except msgspec.DecodeError:
            raise TokenError("oauth_token_url answered with no `access_token`") from None
        return Token(granted.access_token, granted.expires_in)

    def _opener(self) -> urllib.request.OpenerDirector:
        context = ssl.create_default_context()
        if self.cafile:
            context.load_verify_locations(self.cafile)
        proxies = urllib.request.ProxyHandler({} if is_loopback(self.url) else None)
        return urllib.request.build_opener(_NoRedirects, proxies, _WatchedHandler(context=context))


@dataclass(frozen=True)
class TokenFile:
    """Something else keeps it fresh, as Kubernetes does a service account's, so it is read each time."""

    path: str

    def __call__(self) -> Token:
        try:
            return Token(Path(self.path).read_text("utf-8-sig").strip(), 0)
        except (OSError, UnicodeError) as error:
            raise TokenError(f"cannot read oauth_token_file: {error}") from None


@dataclass
class MskIam:
    """A request signed with the process's AWS credentials, which is how MSK takes IAM from clients outside Java.

    The credentials are found once, and refresh themselves. Found anew, a role's would have another session name each
    time, and a broker refuses a re-authentication as another principal.
    """

    region: str
    _credentials: Any = field(default=None, repr=False)
    _searching: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def __call__(self) -> Token:
        """botocore's connections cannot be shut down, so a search that is late is left to end by itself."""
        try:
            return deadlines.within(_AWS_TIMEOUT_SECONDS, self._sign)
        except TimeoutError:
            raise TokenError(f"AWS credentials for MSK were not found within {_AWS_TIMEOUT_SECONDS} s") from None

    def _sign(self) -> Token:
        if not self._searching.acquire(blocking=False):
            raise TimeoutError
        try:
            return self._sign_alone()
        finally:
            self._searching.release()

    def _sign_alone(self) -> Token:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token_from_credentials_provider
        from botocore.credentials import CredentialProvider
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        class Found(CredentialProvider):  # type: ignore[misc]
            def load(_) -> Any:
                return self._credentials.get_frozen_credentials()

        try:
            self._credentials = self._credentials or Session().get_credentials()
            if not self._credentials:
                raise TokenError("no AWS credentials were found for MSK: give this process a role or keys")
            text, expires_at_ms = generate_auth_token_from_credentials_provider(self.region, Found())
        except (BotoCoreError, ClientError, ValueError, RuntimeError, OSError) as error:
            raise TokenError(f"cannot get AWS credentials for MSK: {error}") from None
        if not hasattr(self._credentials, "refresh_needed"):
            self._credentials = None  # Plain keys have no session, and their file may be replaced.
        return Token(text, expires_at_ms / 1000 - time.time())


class TokenCache:
    """Renews a token at half its life, and keeps it to its end while renewing fails."""

    def __init__(self, fetch: Callable[[], Token], clock: Callable[[], float] = time.time) -> None:
        self._fetch, self._clock = fetch, clock
        self._lock = threading.Lock()
        self._text = self._failure = ""
        self._renew_at = self._expires_at = -math.inf

    def token(self) -> str:
        with self._lock:
            if (now := self._clock()) >= self._renew_at:
                try:
                    self._text, lifetime_seconds = self._fetch()
                except TokenError as error:
                    self._failure, self._renew_at = str(error), self._clock() + _RETRY_SECONDS
                else:
                    self._failure = ""
                    self._renew_at, self._expires_at = now + lifetime_seconds / 2, now + lifetime_seconds
            if self._failure and now >= self._expires_at:
                raise TokenError(self._failure)
            return self._text

    def renew_soon(self) -> None:
        """The broker may have refused this token."""
        with self._lock:
            self._renew_at = -math.inf


def token_provider(cache: TokenCache, extensions: dict[str, str]) -> object:
    """For kafka-python, which is imported only once something connects."""
    from kafka.net.sasl.oauth import AbstractTokenProvider

    class CachedTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
        def token(self) -> str:
            return cache.token()

        def extensions(self) -> dict[str, str]:
            return extensions

    return CachedTokenProvider()
