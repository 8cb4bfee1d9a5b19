"""One version of the policy file, made ready to say which policies a request falls under."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from urllib.parse import unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from throttlewatch.events import APPLICATION, clip
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies import paths
from throttlewatch.limiter.policies.addresses import Address, Addresses, Networks
from throttlewatch.limiter.policies.hits import ON_PLAN, HitKey, HitKeys, UnknownPolicy
from throttlewatch.limiter.policies.keys import ADDRESS_IF_ANONYMOUS, LONGEST_KEY, KeyOf, key_function
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.paths import EndpointNames, PathTree
from throttlewatch.limiter.policies.policy import Claim, Policy, Shortcut
from throttlewatch.limiter.policies.proxies import Proxies
from throttlewatch.limiter.policies.schema import DEFAULT_GROUP, LimiterConfig
from throttlewatch.limiter.request import Request

_MOST_ROUTES = 8192
_LONGEST_CACHED_PATH = 256
_IDENTITIES = {"user", "auto", "client", "api_key", "target"}
_ADDRESS = key_function(["ip"], ())

Templates = Callable[[str], str | None]
"""Gives the template of the application's route for a path."""


Match = tuple["Matcher", tuple[str, ...], int]
"""With the captures that the key uses, and the cost."""


class Matcher:
    """A policy's `match`."""

    def __init__(self, policy: Policy, position: int, ignores_case: bool) -> None:
        match = policy.config.match
        self.policy, self.position = policy, position
        self.pattern = match.regex or (match.path if match.path != "/" else None)
        self.prefix = paths.literal_start(match.regex) if match.regex else match.path or ""
        self.methods = {*match.methods, *(["HEAD"] if "GET" in match.methods else [])}
        self.conditional = bool(match.query or match.groups or match.signed_in is not None)
        self._regex = re.compile(match.regex, re.DOTALL | re.IGNORECASE * ignores_case) if match.regex else None
        self._captured = [n for n, part in enumerate(paths.segments_of(match.path or "")) if part.startswith("{")]
        self._costs: PathTree[int] = PathTree(ignores_case)
        for path, cost in policy.config.costs.items():
            self._costs.add(path, cost)
        self._keeps_captures = not {"captures", *match.capture_names}.isdisjoint(policy.config.key)
        self.reads_path = bool(match.regex) or self._keeps_captures
        """Whether the match depends on more than the patterns that a path falls under."""
        self.constant: Match | None = None if self.reads_path or policy.config.costs else (self, (), 1)
        """The match, where it is the same for every path under `prefix`."""
        particular = match.query or match.groups or self._keeps_captures or policy.by_network
        plain = policy.immediate and not particular and policy.config.max_body is None
        self.uniform = plain and match.signed_in is None
        self.skips_anonymous = bool(match.signed_in) or "user" in policy.config.key
        self.asks_who = bool(match.groups or match.signed_in is not None or _IDENTITIES.intersection(policy.config.key))
        self.by_address = plain and policy.key_kind in ADDRESS_IF_ANONYMOUS

    def match(self, path: str, segments: list[str]) -> Match | None:
        """For a path under `prefix`."""
        if self._regex is None:
            captures = tuple([segments[n] for n in self._captured])
        else:
            clean, fullmatch = "/" + "/".join(segments), self._regex.fullmatch
            if not (found := fullmatch(clean) or fullmatch(clean + "/") or fullmatch(path)):
                return None
            captures = found.groups("")
        return self, captures if self._keeps_captures else (), self.cost(segments)

    def cost(self, segments: list[str]) -> int:
        return (self._costs.find(segments) or [1])[-1] if self.policy.config.costs else 1


class MatchedRoute(Struct, eq=False):
    """All that follows from a method and a path."""

    endpoint: str
    matches: list[Match]
    excluded: bool = False
    shows_limits: bool = False
    wants_client: bool = False
    max_body: int | None = None
    """The body size past which no further policy changes its answer."""
    queues: bool = False
    detailed: bool = False
    """Whether more than the method, the path and the peer must be read."""
    observed_as: str = ""
    """The policy under which the middleware records what the application itself refuses."""
    shortcut: Shortcut | None = None
    """Set if the policies apply to all callers alike, and all have one key."""
    anonymous_shortcut: Shortcut | None = None
    """For a caller with no user, client id or API key, to whom fewer policies and kinds of key may apply."""


class Policies:
    """It counts nothing, so anyone can ask it for a caller's `claims`. `shortcuts` are for a store on this host."""

    def __init__(
        self, config: LimiterConfig, overrides: OverrideIndex, endpoint_names: EndpointNames, shortcuts: bool = False
    ) -> None:
        self.config, self._overrides, self._shortcuts = config, overrides, shortcuts
        self.by_name = {name: Policy(name, config) for name in config.policies}
        any_case = config.ignore_path_case
        self.matchers = {name: Matcher(policy, n, any_case) for n, (name, policy) in enumerate(self.by_name.items())}
        self.addresses = Addresses(config.ipv6_prefix, config.nat64_prefixes)
        self.proxies = Proxies(config.trusted_proxies or (), self.addresses, config.client_address_header)
        self.follow_overrides()
        self.behind_proxies = bool(config.trusted_proxies)
        identity = config.identity
        self.reads_identity = bool(identity.proxy_headers or identity.api_key_header or identity.client_from)
        self.excludes_callers = bool(config.exclude.users or config.exclude.networks)
        self._excluded_users, self._excluded_networks = set(config.exclude.users), Networks(config.exclude.networks)
        self._named_groups = {group for policy in config.policies.values() for group in policy.match.groups}
        self._endpoint_names = endpoint_names
        self._by_path: Cache[object, MatchedRoute] = Cache(_MOST_ROUTES)
        self._by_template: Cache[object, MatchedRoute] = Cache(_MOST_ROUTES)
        self._by_shape: Cache[object, MatchedRoute] = Cache(_MOST_ROUTES, patience=0)
        self._limits_path_end = config.limits_endpoint and config.limits_endpoint.rpartition("/")[2]
        self._tree: PathTree[Matcher | None] = PathTree(any_case)
        for matcher in self.matchers.values():
            self._tree.add(matcher.prefix, matcher)
            for path in matcher.policy.config.costs:
                self._tree.add(path)
        self._excluded_paths: PathTree[bool] = PathTree()
        for path in config.exclude.paths:
            self._tree.add(path, None)
            self._excluded_paths.add(path, True)
        self._observed_as = APPLICATION + "-429" * (APPLICATION in config.policies) if config.observe else ""

    def follow_overrides(self) -> None:
        """Work out again what depends on the overrides in force."""
        config, overrides = self.config, self._overrides
        self.hit_keys = {
            name: HitKeys(policy, self.addresses, overrides, config.max_keys, self._shortcuts)
            for name, policy in self.by_name.items()
        }
        self.needs_caller = bool(
            config.policies or config.exclude.users or config.limits_endpoint or overrides.names_callers
        )
        """Otherwise nobody asks who is calling until the application refuses, as that may cost it a query."""

    def forget_shortcuts(self) -> None:
        """They lead to the counters that a store had opened."""
        for routes in (self._by_path, self._by_template, self._by_shape):
            routes.clear()
        self.follow_overrides()

    def read_hit(self, policy: str, key: object, plan: object = None) -> HitKey:
        if policy not in self.by_name:
            raise UnknownPolicy(policy, self.by_name) from None
        return self.hit_keys[policy][key if plan is None else (ON_PLAN, key, plan)]

    def route(self, method: str, path: str, templates: Templates | None = None) -> MatchedRoute:
        """The middleware gives `templates`."""
        if (route := self._by_path.get((method, path, templates))) is not None:
            return route
        template = templates(path) if templates and "/." not in path else None
        if template and template != path and (self._limits_path_end is None or self._limits_path_end not in path):
            # An id may never come again, so these are remembered by template.
            place = self._tree.place(path.split("/")) if self._tree.below else None
            if (route := self._by_template.get(key := (method, template, place))) is not None:
                return route
            found = self._tree.find(path.split("/"))
            if not any(matcher.reads_path if matcher else self.config.ignore_path_case for matcher in found):
                return _remember(self._by_template, key, self.match_route(method, path, templates), len(method))
        route = self.match_route(method, path, templates)
        return _remember(self._by_path, (method, path, templates), route, len(method) + len(path))

    def match_route(self, method: str, path: str, templates: Templates | None, only: str | None = None) -> MatchedRoute:
        """With `only`, the route has that policy alone, whatever its path and methods."""
        written = paths.segments_of(path)
        segments = paths.without_dots(written) if "/." in path else written
        found: dict[Matcher, Match] = {}
        excluded, pattern = False, None
        # Servers differ on `..` and on letter case, so a policy covers each reading, and an exclusion the exact one.
        for reading in (segments,) if segments is written else (written, segments):
            for matcher in self._tree.find(reading):
                if matcher is None:
                    excluded = segments is written and bool(self._excluded_paths.find(segments))
                elif match := matcher.constant or matcher.match(path, reading):
                    if matcher in found:  # The dearer reading counts.
                        match = matcher, match[1], max(match[2], found[matcher][2])
                    found[matcher], pattern = match, matcher.pattern or pattern
        clean = "/" + "/".join(segments)
        endpoint = (templates and (templates(path) or (clean != path and templates(clean)))) or pattern
        if not endpoint:
            endpoint = self._endpoint_names.name(segments) if path.startswith("/") else paths.OTHER
        if only:
            if (matcher := self.matchers.get(only)) is None:
                raise UnknownPolicy(only, self.by_name)
            found = {matcher: found.get(matcher) or (matcher, (), matcher.cost(segments))}
        observed_as = self._observed_as if templates and not only else ""
        method, is_limits_path = method.upper(), clean == self.config.limits_endpoint and not only
        # Paths that differ only in an id have the same route.
        shape = method, endpoint, excluded, is_limits_path, only, observed_as, *found.values()
        if (route := self._by_shape.get(shape)) is None:
            route = MatchedRoute(clip(endpoint), [], excluded, is_limits_path and method == "GET")
            route.detailed, route.observed_as = self.reads_identity or is_limits_path, observed_as
            self._add_matches(route, method, found.values(), bool(only))
            _remember(self._by_shape, shape, route, len(method) + len(path))
        return route

    def _add_matches(self, route: MatchedRoute, method: str, found: Iterable[Match], by_name: bool) -> None:
        for match in sorted(found, key=lambda match: match[0].position):
            matcher = match[0]
            policy, config = matcher.policy, matcher.policy.config
            if not policy.on or (
                not by_name and (config.manual or (matcher.methods and method not in matcher.methods))
            ):
                continue
            route.matches.append(match)
            route.wants_client |= "client" in config.key
            route.queues |= policy.queue > 0
            if config.max_body is not None:
                route.max_body = max(route.max_body or 0, config.max_body)
            route.detailed |= bool(config.match.query) or config.max_body is not None
        matchers = [match[0] for match in route.matches]
        if self._shortcuts and all(
            each.uniform and each.policy.key_kind == matchers[0].policy.key_kind for each in matchers
        ):
            route.shortcut = _shortcut(route, route.matches, matchers[0].policy.key_of if matchers else _ADDRESS)
        anonymous = [match for match in route.matches if not match[0].skips_anonymous]
        by_address = self._shortcuts and all(match[0].by_address for match in anonymous)
        route.anonymous_shortcut = _shortcut(route, anonymous, _ADDRESS) if by_address else route.shortcut

    def before_authentication(self, route: MatchedRoute) -> MatchedRoute:
        """`route` without the policies that might treat the request otherwise once its user is known."""
        matches = [] if self._excluded_users else [match for match in route.matches if not match[0].asks_who]
        return replace(route, matches=matches, shortcut=None, anonymous_shortcut=None)

    def address(self, request: Request) -> Address:
        peer = self.addresses[request.ip]
        return self.proxies.client(peer, request.forwarded_for) if request.forwarded_for else peer

    def excludes(self, request: Request, address: Address) -> bool:
        return request.user in self._excluded_users or address in self._excluded_networks

    def in_force(self, found: Sequence[OverrideEntry], address: Address, now: float) -> list[OverrideEntry]:
        """Of the overrides that name a caller, those that hold now. A proxy's address names no caller."""
        is_proxy = address.number >= 0 and (not address.text or self.proxies.trusts(address))
        return [entry for entry in found if entry.expires_at > now and not (is_proxy and entry.ip)]

    def claims(
        self, route: MatchedRoute, request: Request, address: Address, overrides: Sequence[OverrideEntry] = ()
    ) -> list[Claim]:
        claims, costs = [], request.cost
        has_own_limit = overrides or request.preflight or request.plan or request.limits
        for matcher, captures, cost in route.matches:
            policy = matcher.policy
            if matcher.conditional and not (self.covers_caller(policy, request) and _has_query(policy, request)):
                continue
            key_of = policy.key_of
            if (key := key_of(request, address, captures)) is None:
                if request.is_unidentified and not request.user:  # Or an outage would lift the limit.
                    key = key_of(replace(request, user=f"ip:{address.key}"), address, captures)
                if key is None:
                    continue
            if len(key) > LONGEST_KEY:
                key = clip(key, LONGEST_KEY)
            rate = policy.rate
            if has_own_limit or policy.by_network:
                rate = policy.rate_for(address, overrides, request.plan, request.limits, request.preflight)
            if costs != 1:
                cost *= costs if isinstance(costs, int) else costs.get(policy.name, 1)
            claim = rate.claim(key) if policy.concurrent else Claim(policy, rate, key, cost)
            if request.body_size and policy.config.max_body is not None:
                claim.oversize = request.body_size > policy.config.max_body
            claims.append(claim)
        return claims

    def covers_caller(self, policy: Policy, request: Request) -> bool:
        match = policy.config.match
        may_be_either = request.is_unidentified and not request.user
        if match.signed_in is not None and match.signed_in != bool(request.user) and not may_be_either:
            return False
        return not match.groups or not self._groups_of(request.groups).isdisjoint(match.groups)

    def _groups_of(self, groups: Collection[str]) -> set[str]:
        own = {groups} if isinstance(groups, str) else set(groups)
        if not self.config.groups:
            return own & self._named_groups or {DEFAULT_GROUP}
        return {next((name for name, listed in self.config.groups.items() if own.intersection(listed)), DEFAULT_GROUP)}


def _shortcut(route: MatchedRoute, matches: list[Match], key_of: KeyOf) -> Shortcut:
    charges = [(matcher.policy.rate, cost) for matcher, _, cost in matches]
    return Shortcut(route.endpoint, charges, key_of, route.observed_as)


def _remember(cache: Cache[object, MatchedRoute], key: object, route: MatchedRoute, characters: int) -> MatchedRoute:
    """Callers choose methods and paths, so the size of entries is bounded too."""
    return cache.keep(key, route) if characters <= _LONGEST_CACHED_PATH else route


def _has_query(policy: Policy, request: Request) -> bool:
    wanted = policy.config.match.query
    return not wanted or {unquote_plus(pair.partition("=")[0]) for pair in request.query.split("&")}.issuperset(wanted)
