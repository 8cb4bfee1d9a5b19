"""An override as somebody asks for it, and its checks that need nothing stored."""

import ipaddress
from datetime import datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from throttlewatch import ThrottlewatchError
from throttlewatch.config.durations import parse_lifetime
from throttlewatch.events import clip
from throttlewatch.events.overrides import RESET_SECONDS, WIDEST_PREFIX, OverrideAction
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Addresses
from throttlewatch.limiter.policies.values import parse_rate
from throttlewatch.state.override_records import Override
from throttlewatch.state.people_records import new_id
from throttlewatch.text import fold

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

MOST_AT_ONCE = 1000
_LONGEST_REASON = 1000
_Text = Annotated[str, Meta(max_length=4096)]


class OverrideRefused(ThrottlewatchError):
    """A request is malformed, or would do harm."""


class OverrideRequest(Struct, forbid_unknown_fields=True):
    action: OverrideAction
    reason: _Text = ""
    client: _Text = ""
    ip: _Text = ""
    target: _Text = ""
    service: _Text = ""
    policy: _Text = ""
    limit: _Text | int = ""
    duration: _Text | int = ""
    alert: _Text = ""
    replace: bool | list[_Text] = False
    """Whether to end overrides with the same terms that would outlast it, or the ids of those to end."""
    force: bool = False
    """Whether to save it in spite of doubts."""


def to_override(request: OverrideRequest, author: str, now: datetime, rule: str = "") -> Override:
    """With its subject normalized as in events. A client that is an address is taken as that `ip`."""
    client, ip, target, policy = (
        request.client.strip(),
        request.ip.strip(),
        fold(request.target),
        request.policy.strip(),
    )
    if sum(map(bool, (client, ip, target))) != 1:
        raise OverrideRefused("name exactly one of `client`, `ip` and `target`")
    if client == NO_ADDRESS.key:
        raise OverrideRefused("`unknown` stands for every caller whose address is not known, and names nobody")
    if network := read_network(client or ip):
        client, ip = "", _canonical(network)
    elif ip:
        raise OverrideRefused("`ip`: write an address or a network, like 203.0.113.7 or 203.0.113.0/24")
    if not 1 <= len(reason := request.reason.strip()) <= _LONGEST_REASON:
        raise OverrideRefused(f"give a `reason`, of at most {_LONGEST_REASON:,} characters")
    if request.action == "block" and policy:
        raise OverrideRefused("a block refuses every request, and takes no `policy`")
    if request.action == "limit" and not (policy and request.limit != ""):
        raise OverrideRefused("a changed limit needs a `policy` and a `limit`")
    if request.action != "limit" and request.limit != "":
        raise OverrideRefused(f"a {request.action} takes no `limit`")
    return Override(
        id=new_id(),
        action=request.action,
        client=clip(client),
        ip=ip,
        target=clip(target),
        service=clip(request.service.strip()),
        policy=clip(policy),
        limit=_limit(request.limit) if request.action == "limit" else "",
        reason=clip(reason, 8 * _LONGEST_REASON),
        created_by=author,
        created_at=now,
        expires_at=now
        + (timedelta(seconds=RESET_SECONDS) if request.action == "reset" else _duration(request.duration)),
        alert=clip(request.alert),
        rule=rule,
    )


def read_network(text: str) -> Network | None:
    """An address is a network of one. IPv4 that is written as IPv6 is IPv4, as it is to the limiter."""
    host, slash, length = text.partition("/")
    try:
        written = ipaddress.ip_network(f"{host.partition('%')[0]}{slash}{length}", strict=False)
    except ValueError:
        return None
    host_bits = written.max_prefixlen - written.prefixlen
    first = ipaddress.ip_address(Addresses(128)[str(written.network_address)].text)
    if first.version == written.version or host_bits > first.max_prefixlen:
        return written
    return ipaddress.ip_network((first, first.max_prefixlen - host_bits), strict=False)


def overlaps(one: Network, other: Network) -> bool:
    return one.version == other.version and one.overlaps(other)


def _canonical(network: Network) -> str:
    if network.prefixlen < (widest := WIDEST_PREFIX[network.version]):
        raise OverrideRefused(f"{network} is too wide: the widest IPv{network.version} network is a /{widest}")
    return str(network.network_address if network.num_addresses == 1 else network)


def _limit(text: str | int) -> str:
    try:
        return str(parse_rate(text))
    except ValueError as error:
        raise OverrideRefused(f"`limit`: {str(error).partition(';')[0]}") from None


def _duration(text: str | int) -> timedelta:
    if text == "":
        raise OverrideRefused("give a `duration`, such as 4h or 3d")
    try:
        return parse_lifetime(text)
    except ValueError as error:
        raise OverrideRefused(f"`duration`: {error}") from None
