"""Requests to the provider. A library's message may quote a request, and with it a secret, so none is passed on."""

from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import requests

from throttlewatch import ThrottlewatchError
from throttlewatch.events import clip

_TIMEOUT_SECONDS = 15  # The deadline of the whole exchange comes first.

Answer = TypeVar("Answer")


class SignInFailed(ThrottlewatchError):
    """The provider is unavailable, or its answer cannot be trusted."""


class ProviderRefusal(SignInFailed):
    """An OAuth error, from an endpoint or by way of the browser."""

    def __init__(self, code: str, description: str | None, status: int = 400) -> None:
        super().__init__(
            f"the provider answered {clip(code)}" + (f" ({clip(description, 300)})" if description else "")
        )
        self.code = code
        self.is_of_client = code in ("invalid_client", "unauthorized_client") or status == 401


class _ErrorAnswer(msgspec.Struct):
    error: str
    error_description: str | None = None


def ask(url: str, form: dict[str, str] | None = None, auth: Any = None) -> requests.Response:
    """A form is posted to that address alone, since it may hold the client's secret."""
    method, headers = "POST" if form else "GET", {"Accept": "application/json, application/jwt"}
    try:
        response = requests.request(
            method, url, data=form, auth=auth, headers=headers, allow_redirects=not form, timeout=_TIMEOUT_SECONDS
        )
    except requests.exceptions.SSLError:
        raise SignInFailed(f"TLS with {url} failed. REQUESTS_CA_BUNDLE names a private authority") from None
    except requests.RequestException:
        raise SignInFailed(f"{url} does not answer") from None
    if form:
        with suppress(msgspec.DecodeError):
            refusal = msgspec.json.decode(response.content, type=_ErrorAnswer)
            raise ProviderRefusal(refusal.error, refusal.error_description, response.status_code)
    if response.status_code >= 300:
        raise SignInFailed(f"{url} answered {response.status_code}")
    return response


def decoded(response: requests.Response, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise SignInFailed(f"{response.url} does not answer as an OpenID Connect provider does: {error}") from None
