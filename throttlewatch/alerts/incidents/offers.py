"""What to do about each cause."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec

from throttlewatch.alerts.records import Alert
from throttlewatch.overrides.links import form_link

Quote = Callable[[str], str]


@dataclass(frozen=True)
class Offer:
    """Something to do. `link` is a path of the dashboard, and `text` is to be copied."""

    title: str
    link: str = ""
    text: str = ""


def some(names: Sequence[str], quote: Quote = str, most: int = 3) -> str:
    return ", ".join(map(quote, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def against_attack(incident_id: str, taken: Sequence[str], is_on_logins: bool, quote: Quote) -> Iterator[Offer]:
    """The forms find the attackers and the accounts as they open, and so have those that came after the page."""
    yield Offer("Block the attackers", form_link("block", incident=incident_id))
    if taken:
        yield Offer(f"End the sessions and reset the password of {some(taken, quote)}", text="\n".join(taken))
    if is_on_logins:
        yield Offer("Then unlock the accounts that were tried", form_link("reset", incident=incident_id))


def for_caller(first: Alert, cause: str, names: Mapping[str, str]) -> Iterator[Offer]:
    service, policy, limit, client, ip = (
        names.get(name, "") for name in ("service", "policy", "limit", "client", "ip")
    )
    if account := names.get("target"):
        text = (
            f"Something keeps logging in to {account} with a wrong password, which locks it. Please update or stop it."
        )
        yield Offer("Tell the account's owner", text=text)
    if not (client or ip):
        return
    if names.get("key_kind") != "global":
        terms = {"service": service, "policy": policy, "limit": limit, "duration": "1d", "incident": first.incident}
        link = form_link("limit", clients=[client] * bool(client), ips=[ip] * bool(ip), alerts=(), targets=(), **terms)
        yield Offer(f"Raise its limit{f' to {limit}' * bool(limit)} for a day", link)
    if cause == "one-caller":
        text = (
            f"Since {first.fired_at:%F %H:%M} UTC, {service} has been refusing requests from {client or ip}, which go "
            f"over the rate limit {policy}. Please send fewer, and after a 429 wait for as long as Retry-After says. "
            "If you need a higher limit, tell us."
        )
        yield Offer("Ask it to slow down", text=text)
    elif limit:
        name = "shared-" + re.sub(r"\W+", "-", ip)
        lines = f"networks:\n  {name}: [{_yaml(ip)}]\n{_of_policy(policy)}networks: {{{name}: {limit}}}"
        yield Offer("To make that last, merge the lines for its network into the policy file", text=lines)


def against_change(cause: str, names: Mapping[str, str], quote: Quote) -> Iterator[Offer]:
    setting, before = names.get("setting", ""), names.get("before", "")
    if not before:
        yield Offer("Undo that change")
    elif cause == "release":
        yield Offer(f"Roll back to the release {quote(before)}")
    elif setting in ("limit", "mode", "burst"):
        lines = f"{_of_policy(names.get('policy', ''))}{setting}: {before}"
        yield Offer(f"Put the {setting} back to {quote(before)} in the policy file", text=lines)
    else:
        yield Offer(f"Put {quote(setting)} back as it was in the policy file", text=before)


def for_growth(names: Mapping[str, str]) -> Iterator[Offer]:
    place = {name: names[name] for name in ("service", "policy") if name in names}
    yield Offer("See in Tuning what the limit should be", f"/tuning?{urlencode(place)}")


def _of_policy(policy: str) -> str:
    return f"policies:\n  {_yaml(policy)}:\n    "


def _yaml(text: str) -> str:
    is_plain = re.fullmatch(r"(?i)(?!(on|off|yes|no|true|false|null)$)[a-z][\w-]*|\d+(\.\d+){3}", text)
    return text if is_plain else msgspec.json.encode(text).decode()
