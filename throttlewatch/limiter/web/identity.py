"""Who is calling, as far as the application, a trusted proxy or the request itself says."""

import base64
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from msgspec import Struct

from throttlewatch.limiter.policies.schema import IdentityConfig
from throttlewatch.limiter.policies.values import plan_name
from throttlewatch.limiter.request import Cost, Limits, read_cost

MAX_FORM_BYTES = 16_384

Header = Callable[[str], str]
"""A header's value by its lower-case name: empty if absent, joined by commas if repeated."""


class Identity(Struct, frozen=True):
    """What `identify` returns. A dict with these keys does as well, and None stands for nobody."""

    user: str | None = None
    client: str | None = None
    groups: Collection[str] = ()
    api_key: str | None = None
    target: str | None = None
    cost: Cost = 1
    labels: Mapping[str, object] | None = None
    """A few facts of the application's own, which its events carry."""
    plan: str | None = None
    limits: Limits | None = None


Identified = Identity | Mapping[str, Any] | None


def add_identity(found: Identified, fields: dict[str, Any]) -> None:
    """Set the fields of a request that `identify` has given, or raise and set none. Ids may be numbers or UUIDs."""
    if found is None:
        return
    identity = found if isinstance(found, Identity) else Identity(**found)
    if (identity.labels or identity.limits) and not all(
        isinstance(each or {}, Mapping) for each in (identity.labels, identity.limits)
    ):
        raise TypeError("labels are a dict, and so are limits")
    if identity.cost != 1:
        fields["cost"] = read_cost(identity.cost)
    if identity.user is not None:
        fields["user"] = str(identity.user)
    if identity.client is not None:
        fields["client"] = str(identity.client)
    if identity.api_key is not None:
        fields["api_key"] = str(identity.api_key)
    if identity.target is not None:
        fields["target"] = str(identity.target)
    if (plan := identity.plan) is not None:
        fields["plan"] = plan if type(plan) is str else plan_name(plan)
    if identity.limits:
        fields["limits"] = identity.limits
    if identity.labels:
        fields["labels"] = identity.labels
    if identity.groups:
        fields["groups"] = [identity.groups] if isinstance(identity.groups, str) else list(map(str, identity.groups))


def preferred(header: str) -> list[str]:
    """The values of a list like `a;q=0.5, b, c` that have its highest quality."""
    weighed = []
    for item in header.split(","):
        value, _, parameter = item.partition(";")
        name, _, number = parameter.partition("=")
        try:
            quality = float(number) if name.strip().lower() == "q" else 1.0
        except ValueError:
            quality = 0.0
        if value.strip():
            weighed.append((quality if 0 <= quality <= 1 else 0.0, value.strip()))
    best = max(weighed, default=(0.0, ""))[0]
    return [value for quality, value in weighed if quality == best]


def from_proxy(config: IdentityConfig, header: Header) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, name in (("user", config.user_header), ("client", config.client_header), ("plan", config.plan_header)):
        if name and (values := preferred(header(name))):
            fields[field] = values[0]
    if config.groups_header:
        fields["groups"] = preferred(header(config.groups_header))
    return fields


def api_key(config: IdentityConfig, header: Header) -> str | None:
    value = header(config.api_key_header) if config.api_key_header else ""
    return (value.rpartition(" ")[2] if config.api_key_header == "authorization" else value) or None


def has_small_form(header: Header) -> bool:
    length = header("content-length")
    is_form = header("content-type").lower().startswith("application/x-www-form-urlencoded")
    return is_form and (body_length(length) or 0) <= MAX_FORM_BYTES


def body_length(content_length: str) -> int | None:
    return int(content_length) if content_length.isdecimal() and len(content_length) < 100 else None


def stated_client(config: IdentityConfig, header: Header, query: str, form: bytes) -> str | None:
    """The client id that the caller gives. Nothing has checked it yet."""
    for place in config.client_from:
        if place == "basic":
            client = _basic_user(header("authorization"))
        else:
            pairs = parse_qsl(query if place == "query" else form.decode(errors="replace"))
            client = dict(pairs).get(config.client_parameter, "")
        if client.strip():
            return client.strip()
    return None


def _basic_user(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    try:
        user, _, password = base64.b64decode(credentials).decode(errors="replace").partition(":")
    except ValueError:
        return ""
    # With no password, the first half is itself the secret.
    return unquote_plus(user) if scheme.lower() == "basic" and password else ""
