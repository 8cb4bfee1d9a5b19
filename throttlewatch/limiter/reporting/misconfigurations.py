"""Detects, from a sample of the requests, that the limiter cannot tell callers apart, and says which line to add."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from throttlewatch.events import clip
from throttlewatch.limiter.admission import ReadHeader
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Networks
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.policies.proxies import entries_from_the_right
from throttlewatch.limiter.policies.ranges import NAMED_RANGES
from throttlewatch.limiter.policies.values import UNIX_SOCKET
from throttlewatch.limiter.request import Cost, Limits, Request

log = logging.getLogger("throttlewatch.limiter")

SAMPLES_PER_SECOND = 50
ENOUGH_SAMPLES = 10
"""For a fault that one request cannot show."""
IDENTIFY_FAILURES, QUIET_SECONDS = 5, 120
"""`identify` keeps failing once it has done so this often with no such pause. The pause ends a recurring fault."""

_LONGEST_MESSAGE = 1024  # That a heartbeat takes.
_RECENT_SAMPLES = 1000
_PROXY_FAULTS = {"unlisted proxy", "unread header", "no header"}
_MOST_ADDRESSES_NAMED = 4
_MOST_NETWORKS_REPEATED = 10
_MOST_WATCHED_ADDRESSES = 256
_RANGES = {name: Networks([name]) for name in NAMED_RANGES}
_USUAL_HEADERS = ("X-Forwarded-For", "Forwarded", "X-Real-IP", "CF-Connecting-IP", "Fastly-Client-IP", "True-Client-IP")
_ADD_A_USER = (
    "pass `identify` to the middleware, or run it after authentication; under Django REST framework, add "
    "`throttlewatch.limiter.drf.RateLimitThrottle` to `DEFAULT_THROTTLE_CLASSES`"
)

_Read = Callable[[str], str]


class _Forwarded(NamedTuple):
    header: str
    addresses: list[Address]
    """Those beyond the one that the limiter took for the caller's, the nearest first."""


class Misconfigurations:
    """`inspect` is given requests while `samples_due` is above 0, and any that has a user while `awaits_user`.

    Threads may race in here. That can cost a sample or repeat a log line, and no more.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recurring: dict[str, tuple[int, float]] = {}
        """How often each has been seen, and when last."""
        self.samples_due = SAMPLES_PER_SECOND
        self.awaits_user = True
        self.add_a_user = _ADD_A_USER
        self.identifies = False
        """Whether the application has given the limiter any way to learn of a user."""
        self._found: dict[str, str] = {}
        self._logged: set[str] = set()
        self._lately_seen: set[str] = set()
        self._settings: tuple[object, object] = (None, None)

    def apply(self, policies: Policies) -> None:
        """What was found stays, unless the settings that it is about have changed."""
        self._policies, config = policies, policies.config
        per_user = {name for name, policy in policies.by_name.items() if policy.on and _needs_user(policies, name)}
        proxies, users = (config.trusted_proxies, config.client_address_header), (per_user, config.identity)
        if proxies != self._settings[0]:
            self._forget(*_PROXY_FAULTS)
            self._unlisted: list[str] = []
            self._samples = self._unlisted_samples = 0
            self._user_agents: dict[Address, set[int]] = {}
            self._saw_forwarding = False
        if users != self._settings[1]:
            self._forget("no user")
            self._per_user, self._anonymous_samples = per_user, 0
        self._settings = proxies, users
        self.sample()

    def sample(self) -> None:
        self.samples_due = max(self.samples_due, SAMPLES_PER_SECOND)

    def found(self) -> list[str]:
        """Each is a fault, then `Next step:` and its fix."""
        for kind, (_, seen_at) in self._recurring.copy().items():
            if abs(self._clock() - seen_at) >= QUIET_SECONDS:
                self._forget(kind)
        return [clip(message, _LONGEST_MESSAGE) for message in self._found.values()]

    def note_identify_failure(self, error: Exception) -> None:
        fault = f"`identify` keeps failing with {type(error).__name__}, so callers lose their names and plans"
        self._recur("identify", fault, "read its traceback in the application's log", IDENTIFY_FAILURES)

    def inspect_terms(self, limits: Limits | None, cost: Cost) -> None:
        """A contract comes from the application's database, so a mistake in one must fail no request."""
        for name in () if isinstance(cost, int) else cost.keys() - self._policies.by_name.keys():
            self._recur("terms", f"A `cost` names the unknown policy {name!r}, and is ignored", "correct the name")
        for name, limit in limits.items() if limits else ():
            try:
                if (policy := self._policies.by_name.get(name)) is None:
                    raise ValueError("the policy file has no such policy")
                if limit is not None:
                    policy.rate.changed_to(str(limit))
            except ValueError as error:
                self._recur("terms", f"A caller's limit of {limit!r} for {name!r} is ignored", str(error))

    def _recur(self, kind: str, fault: str, fix: str, enough: int = 1) -> None:
        (count, seen_at), now = self._recurring.get(kind, (0, 0.0)), self._clock()
        count = count + 1 if abs(now - seen_at) < QUIET_SECONDS else 1
        self._recurring[kind] = count, now
        if count >= enough:
            self._report(kind, fault, fix)

    def inspect(
        self, route: MatchedRoute, request: Request, address: Address, header: ReadHeader | None, raw: Any
    ) -> Address:
        """Returns `address`, but with no text if it is a proxy's that hides the caller, so that no event blames it."""
        read = partial(header, raw) if header is not None else None
        if request.user:
            self.awaits_user = False
            self._withdraw("no user")
        elif self.awaits_user and read is not None:
            self._inspect_anonymous(route, read, isinstance(raw, dict) and "user" in raw)
        hidden = self._inspect_address(request, address, read)
        # While a proxy hides its callers, every request is looked at.
        self.samples_due = _RECENT_SAMPLES if hidden else self.samples_due - 1
        return Address("", address.key, address.number) if hidden else address

    def _inspect_anonymous(self, route: MatchedRoute, read: _Read, is_after_authentication: bool) -> None:
        """Anonymous requests are no fault, unless they bring credentials or no user could ever be known."""
        names = [matcher.policy.name for matcher, *_ in route.matches if matcher.policy.name in self._per_user]
        could_know = self.identifies or is_after_authentication or self._policies.config.identity.user_header
        if names and (read("authorization") or not could_know):
            self._anonymous_samples += 1
            if self._anonymous_samples >= ENOUGH_SAMPLES:
                fault = f"The policy {names[0]} limits nobody, because no request has had a user"
                self._report("no user", fault, self.add_a_user)

    def _inspect_address(self, request: Request, address: Address, read: _Read | None) -> bool:
        """Whether `address` is a proxy's, and no caller's."""
        trusted, peer = self._policies.config.trusted_proxies, self._policies.addresses[request.ip]
        if self._samples >= _RECENT_SAMPLES:
            self._age()
        self._samples += 1
        if address is NO_ADDRESS and read is not None and not self._policies.proxies.trusts(address):
            self._report_unlisted(address, forwarded := _forwarded(self._policies, request, address, read))
            return forwarded is not None
        if address != peer:
            self._saw_forwarding = True
            self._withdraw("no header")
        elif trusted and (isinstance(trusted, int) or self._policies.proxies.trusts(peer)):
            return read is not None and self._inspect_listed(request, peer, read)
        if not (trusted is None or (trusted and isinstance(trusted, list))) or not (kind := _range_of(address)):
            return False
        forwarded = _forwarded(self._policies, request, address, read)
        if trusted is None:
            certain = forwarded is not None or (read is not None and self._serves_many(address, read))
        elif forwarded is None:
            return False
        else:  # With proxies listed, this may be a caller who writes the header itself, unless most requests are so.
            self._unlisted_samples += 1
            certain = ENOUGH_SAMPLES <= self._unlisted_samples > self._samples / 2
        if certain or (forwarded is not None and kind == "private" and address == peer):
            self._report_unlisted(address, forwarded)
        return certain

    def _age(self) -> None:
        """Older samples count half, and a fault that has stopped showing is withdrawn."""
        self._samples, self._unlisted_samples = self._samples // 2, self._unlisted_samples // 2
        for kind in _PROXY_FAULTS - self._lately_seen:
            self._withdraw(kind)
        self._lately_seen = set()

    def _inspect_listed(self, request: Request, proxy: Address, read: _Read) -> bool:
        """A listed proxy gave no address in the header that is read. Its own health checks look like that too."""
        expected, forwarded = (
            _usual_form(self._policies.proxies.header),
            _forwarded(self._policies, request, proxy, read),
        )
        if forwarded is not None and forwarded.header != expected:
            fault = f"A trusted proxy sends {forwarded.header} and no {expected}, so its callers share one budget"
            fix = f"if the proxy sets that header itself, add {_header_line(forwarded)} to the policy file"
            self._report("unread header", fault, fix)
            return True
        if not self._saw_forwarding and self._serves_many(proxy, read):
            fault = f"A trusted proxy sends no {expected}, so its callers share one budget"
            self._report("no header", fault, "have it send that header, or name its own in `client_address_header`")
            return True
        return False

    def _serves_many(self, address: Address, read: _Read) -> bool:
        """With no header to go by, a proxy shows in the variety of its user agents."""
        if any(read(name.lower()) for name in _USUAL_HEADERS):
            return False
        if address not in self._user_agents and len(self._user_agents) >= _MOST_WATCHED_ADDRESSES:
            self._user_agents = {}
        if len(seen := self._user_agents.setdefault(address, set())) < ENOUGH_SAMPLES:
            seen.add(hash(read("user-agent")))
        return len(seen) >= ENOUGH_SAMPLES

    def _report_unlisted(self, proxy: Address, forwarded: _Forwarded | None) -> None:
        chain = [proxy, *(forwarded.addresses[:-1] if forwarded else ())]
        names = list(dict.fromkeys([*self._unlisted, *_proxy_names(chain)]))
        if len(names) > _MOST_ADDRESSES_NAMED or "private" in names:
            names = ["private", *(name for name in names if name in ("cloudflare", "fastly", UNIX_SOCKET))]
        self._unlisted = names
        stated = self._policies.config.trusted_proxies
        listed = stated if isinstance(stated, list) else []
        is_long = len(listed) > _MOST_NETWORKS_REPEATED
        fix = f"add the entries of {_proxies_line(names)}" if is_long else f"add {_proxies_line([*listed, *names])}"
        if forwarded is None:
            fix = f"have the proxy send {_usual_form(self._policies.proxies.header)}, and {fix}"
        elif forwarded.header.lower() != self._policies.proxies.header:
            fix += f" and {_header_line(forwarded)}"
        fix += " to the policy file"
        if proxy is NO_ADDRESS:
            fault = "Requests have no peer address, as on a Unix socket, so they all share the key unknown"
        else:
            fault = f"A proxy that is not listed ({names[0]}) forwards requests, so its callers share one budget"
            fix += ", or `trusted_proxies: []` if there is no proxy" if stated is None else ""
        self._report("unlisted proxy", fault, fix)

    def _report(self, kind: str, fault: str, fix: str) -> None:
        message = f"{fault}. Next step: {fix}"
        self._found = self._found | {kind: message}
        self._lately_seen.add(kind)
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning("%s.", message)

    def _withdraw(self, kind: str) -> None:
        if kind in self._found:
            self._found = {other: message for other, message in self._found.items() if other != kind}

    def _forget(self, *kinds: str) -> None:
        for kind in kinds:
            self._withdraw(kind)
            self._logged.discard(kind)


def _needs_user(policies: Policies, name: str) -> bool:
    policy = policies.config.policies[name]
    return "user" in policy.key or bool(policy.match.signed_in)


def _forwarded(policies: Policies, request: Request, address: Address, read: _Read | None) -> _Forwarded | None:
    """The first header, beginning with the one that is read, which names somebody beyond `address`."""
    own = policies.proxies.header
    for name in dict.fromkeys([_usual_form(own), *_USUAL_HEADERS]):
        value = read(name.lower()) if read else request.forwarded_for if name.lower() == own else ""
        if value:
            addresses = [policies.addresses[entry] for entry in entries_from_the_right(name.lower(), value)]
            if address in addresses:
                addresses = addresses[addresses.index(address) + 1 :]
                if not addresses:
                    return None  # The proxies say that this is the caller.
            if addresses and addresses[0].number >= 0:
                return _Forwarded(name, addresses)
    return None


def _range_of(address: Address) -> str | None:
    return next((name for name, networks in _RANGES.items() if address in networks), None)


def _proxy_names(chain: Iterable[Address]) -> Iterator[str]:
    """What to list for each address, up to the first that is not where proxies are."""
    for address in chain:
        if (kind := UNIX_SOCKET if address is NO_ADDRESS else _range_of(address)) is None:
            return
        yield address.text if kind == "private" else kind


def _usual_form(header: str) -> str:
    return next((name for name in _USUAL_HEADERS if name.lower() == header), header)


def _proxies_line(names: Iterable[str]) -> str:
    short = dict.fromkeys(name.removesuffix("/128" if ":" in name else "/32") for name in names)
    quoted = (f'"{name}"' if ":" in name else name for name in short)
    return f"`trusted_proxies: [{', '.join(quoted)}]`"


def _header_line(forwarded: _Forwarded) -> str:
    return f"`client_address_header: {forwarded.header}`"
