"""Links to the form for overrides, already filled in."""

from collections.abc import Mapping, Sequence
from urllib.parse import unquote, urlencode

from throttlewatch.events.overrides import OverrideAction


def form_link(
    action: OverrideAction,
    *,
    ips: Sequence[str] = (),
    clients: Sequence[str] = (),
    targets: Sequence[str] = (),
    alerts: Sequence[str] = (),
    limit: str = "",
    **terms: str,
) -> str:
    """`terms` are `service`, `policy`, `duration` and `reason`. With no callers, the form finds the `alerts`' own."""
    lists = {"ips": ips, "clients": clients, "targets": targets, "alert": alerts}
    joined = {name: ",".join(each.replace("%", "%25").replace(",", "%2C") for each in lists[name]) for name in lists}
    query = {"action": action, **joined, **terms, "new_limit": limit}
    return "/overrides/new?" + urlencode({name: value for name, value in query.items() if value}, safe=":/,")


def listed(query: Mapping[str, str], name: str) -> list[str]:
    return [unquote(each) for each in query.get(name, "").split(",") if each]
