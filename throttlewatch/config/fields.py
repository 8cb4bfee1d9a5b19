"""Types for the values of settings and rules files."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, SecretStr

from throttlewatch.config.durations import format_duration, parse_duration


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
