"""Keys: the text that says whose budget a request spends. Two different callers never get the same text."""

import hashlib
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial

from throttlewatch.events import clip
from throttlewatch.limiter.model import Request
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses

LONGEST_KEY = 256
ADDRESS_IF_ANONYMOUS = {"ip", "auto", "api_key", "client"}

KeyOf = Callable[[Request, Address, Sequence[str]], str | None]
"""Gives the key from a request, its client's address and its path's captures; None if the policy does not apply."""


def fold(name: str) -> str:
    """One spelling for an account: `Ann`, ` ann` and the same in full-width letters are `ann`."""
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFKC", name.strip()[: 4 * LONGEST_KEY]).casefold().strip()


def fingerprint(api_key: str) -> str:
    return "sha256:" + hashlib.sha256(api_key.strip().encode(errors="backslashreplace")).hexdigest()[:16]


def _unlike_an_address(kind: str, name: str) -> str:
    """Where a key falls back to the address, a name that could pass for one is marked with its kind."""
    return f"{kind}:{name}" if ":" in name or name.count(".") == 3 or name == NO_ADDRESS.key else name


def _join(parts: Sequence[str]) -> str:
    text = "|".join(parts)
    if "\\" in text or text.count("|") >= len(parts):
        return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)
    return text


_PARTS: dict[str, KeyOf] = {
    "ip": lambda request, address, captures: address.key,
    "global": lambda request, address, captures: "global",
    "user": lambda request, address, captures: fold(request.user) if request.user else None,
    "target": lambda request, address, captures: None if request.target is None else fold(request.target),
    "api_key": lambda request, address, captures: fingerprint(request.api_key) if request.api_key else address.key,
    "auto": lambda request, address, captures: (
        _unlike_an_address("user", fold(request.user)) if request.user else address.key
    ),
    "client": lambda request, address, captures: (
        _unlike_an_address("client", request.client) if request.client else address.key
    ),
}


def _capture(position: int, request: Request, address: Address, captures: Sequence[str]) -> str:
    return fold(captures[position]) if captures else ""


def key_function(parts: Sequence[str], capture_names: Sequence[str]) -> KeyOf:
    names = [name for part in parts for name in (capture_names if part == "captures" else [part])]
    readers = [
        partial(_capture, capture_names.index(name)) if name in capture_names else _PARTS[name] for name in names
    ]
    if len(readers) == 1:
        return readers[0]

    def combined(request: Request, address: Address, captures: Sequence[str]) -> str | None:
        found = []
        for read in readers:
            if (part := read(request, address, captures)) is None:
                return None
            found.append(part)
        return _join(found)

    return combined


def spelling_function(key_kind: str, ipv6_prefix: int) -> Callable[[str], str] | None:
    """What turns a key given to `hit` into the one that a request would have; None if it is used as it is."""
    addresses = Addresses(ipv6_prefix)
    spellings: dict[str, Callable[[str], str]] = {
        "ip": lambda key: addresses[key].key if ":" in key else key,
        "user": fold,
        "target": fold,
        "api_key": fingerprint,
        "global": lambda key: "global",
    }
    return spellings.get(key_kind)


def client_of(request: Request, address: Address) -> tuple[str, str]:
    """An event's `client` and `client_kind`."""
    if request.client:
        return clip(request.client), "client"
    if request.user:
        return clip(request.user.strip()), "user"
    if request.api_key:
        return fingerprint(request.api_key), "api_key"
    return address.key, "ip"
