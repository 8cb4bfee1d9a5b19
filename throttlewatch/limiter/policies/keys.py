"""Keys: the text that says whose budget a request spends. Two different callers never get the same text."""

import hashlib
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from types import MethodType

from msgspec.structs import replace

from throttlewatch.events import clip
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses
from throttlewatch.limiter.request import Request
from throttlewatch.text import fold

LONGEST_KEY = 256
ADDRESS_IF_ANONYMOUS = {"ip", "auto", "api_key", "client"}
NOBODY = Request("", "")
"""The request of a `hit` whose key names no user, client, API key or target."""

_HEXADECIMAL = re.compile(r"[0-9a-f]+")
_NUMBER = re.compile(r"[+-]?(?:\d[\d_]*+(?:\.[\d_]*+)?|\.\d[\d_]*+)(?:e[+-]?0*\d{1,2})?")

Caller = tuple[Request, Address, Sequence[str]]
KeyOf = Callable[[Request, Address, Sequence[str]], str | None]
"""Gives the key from a request, its client's address and its path's captures; None if the policy does not apply."""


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


def _user_or_address(request: Request, address: Address, captures: Sequence[str]) -> str:
    if not request.user:
        return address.key
    name = fold(request.user)
    return _unlike_an_address("user", name) if ":" in name or "." in name or name == NO_ADDRESS.key else name


_PARTS: dict[str, KeyOf] = {
    "ip": lambda request, address, captures: address.key,
    "global": lambda request, address, captures: "global",
    "user": lambda request, address, captures: fold(request.user) if request.user else None,
    "target": lambda request, address, captures: None if request.target is None else fold(request.target),
    "api_key": lambda request, address, captures: fingerprint(request.api_key) if request.api_key else address.key,
    "auto": _user_or_address,
    "client": lambda request, address, captures: (
        _unlike_an_address("client", request.client) if request.client else address.key
    ),
}


def _capture(position: int, request: Request, address: Address, captures: Sequence[str]) -> str:
    return capture_value(captures[position]) if captures else ""


def capture_value(text: str) -> str:
    """One form for all that a route may read as one value: `007` and `7.0` are `7`, and so for a UUID's forms."""
    if text.isascii() and text.isdigit() and text[0] != "0":
        return text
    text = fold(text)
    digits = text.replace("urn:", "").replace("uuid:", "").strip("{}").replace("-", "")
    is_uuid = len(digits) == 32 and _HEXADECIMAL.fullmatch(digits)
    if is_uuid and not digits.isdigit():
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
    if not _NUMBER.fullmatch(text):
        return digits.lstrip("0") or "0" if is_uuid else text  # With no letters, a UUID can be written as a number is.
    plain = f"{Decimal(text.replace('_', '')):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return "0" if plain == "-0" else plain


def _part_names(parts: Sequence[str], capture_names: Sequence[str]) -> list[str]:
    return [name for part in parts for name in (capture_names if part == "captures" else [part])]


def key_function(parts: Sequence[str], capture_names: Sequence[str]) -> KeyOf:
    names = _part_names(parts, capture_names)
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


def key_reader(
    parts: Sequence[str], capture_names: Sequence[str], addresses: Addresses
) -> Callable[[str], Caller | None]:
    """Gives the caller whom a key given to `hit` stands for, so that it is normalized as a request's is.

    A combined key has its parts joined by `|`. With another number of them, it stands for nobody.
    """
    readers = [_part_reader(name, capture_names, addresses) for name in _part_names(parts, capture_names)]
    nobody: Caller = NOBODY, NO_ADDRESS, [""] * len(capture_names)

    def read(text: str) -> Caller | None:
        if len(values := text.split("|")) != len(readers):
            return None
        caller = nobody
        for with_part, value in zip(readers, values, strict=True):
            caller = with_part(caller, value)
        return caller

    return MethodType(readers[0], nobody) if len(readers) == 1 else read


def _part_reader(name: str, capture_names: Sequence[str], addresses: Addresses) -> Callable[[Caller, str], Caller]:
    """Adds what one part of a key says to what is known of the caller."""
    if name == "global":
        return lambda caller, value: caller
    if name in capture_names:
        at = capture_names.index(name)
        return lambda caller, value: (caller[0], caller[1], (*caller[2][:at], value, *caller[2][at + 1 :]))
    if name == "ip":
        return lambda caller, value: (caller[0], addresses[value], caller[2])
    field, may_be_address = "user" if name == "auto" else name, name in ADDRESS_IF_ANONYMOUS

    def with_name(caller: Caller, value: str) -> Caller:
        request, address, captures = caller
        if may_be_address and (":" in value or value.count(".") == 3) and (found := addresses[value]).number >= 0:
            return request, found, captures
        if field == "user" and request is NOBODY:  # In half the time that `replace` takes.
            return Request("", "", None, value), address, captures
        return replace(request, **{field: value}), address, captures

    return with_name


def user_of(request: Request) -> str:
    """An event's `user`."""
    return clip(fold(request.user)) if request.user else ""


def client_of(request: Request, address: Address) -> tuple[str, str]:
    """An event's `client` and `client_kind`."""
    if request.client:
        return clip(request.client), "client"
    if request.user:
        return user_of(request), "user"
    if request.api_key:
        return fingerprint(request.api_key), "api_key"
    return (address.key, "ip") if address.text or address is NO_ADDRESS else ("", "proxy")
