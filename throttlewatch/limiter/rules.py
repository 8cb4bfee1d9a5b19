"""One version of the policy file, made ready to say which policies a request falls under."""

import re
from collections.abc import Callable, Collection, Sequence
from urllib.parse import unquote_plus

from msgspec import Struct

from throttlewatch.events import clip
from throttlewatch.limiter import paths
from throttlewatch.limiter.addresses import Address, Networks, Proxies, parse_address
from throttlewatch.limiter.config import DEFAULT_GROUP, LimiterConfig
from throttlewatch.limiter.keys import LONGEST_KEY
from throttlewatch.limiter.model import Claim, Request
from throttlewatch.limiter.paths import EndpointNames, PathTree
from throttlewatch.limiter.policy import Policy, Tables

_MOST_PLANS = 8192
_LONGEST_CACHED_PATH = 256

Templates = Callable[[str], str | None]
"""Gives the template of the application's route for a path."""


class Matcher:
    """A policy's `match`."""

    def __init__(self, policy: Policy, position: int) -> None:
        match = policy.config.match
        self.policy, self.position = policy, position
        self.pattern = match.regex or (match.path if match.path != "/" else None)
        self.prefix = paths.literal_start(match.regex) if match.regex else match.path or ""
        self.methods = {*match.methods, *(["HEAD"] if "GET" in match.methods else [])}
        self.conditional = bool(match.query or match.groups or match.signed_in is not None)
        self._regex = re.compile(match.regex, re.DOTALL) if match.regex else None
        self._captured = [n for n, part in enumerate(paths.segments_of(match.path or "")) if part.startswith("{")]
        self._costs: PathTree[int] = PathTree()
        for path, cost in policy.config.costs.items():
            self._costs.add(path, cost)

    def captures(self, path: str, segments: list[str]) -> Sequence[str] | None:
        """For a path under `prefix`: what it captures, or None if it does not match."""
        if self._regex is None:
            return [segments[n] for n in self._captured]
        clean = "/" + "/".join(segments)
        for spelling in (clean, clean + "/", path):
            if match := self._regex.fullmatch(spelling):
                return match.groups("")
        return None

    def cost(self, segments: list[str]) -> int:
        return (self._costs.find(segments) or [1])[-1] if self.policy.config.costs else 1


class Plan(Struct, gc=False):
    """All that follows from a method and a path."""

    endpoint: str
    matches: list[tuple[Matcher, Sequence[str], int]]
    """Each with its captures and its cost."""
    excluded: bool = False
    shows_limits: bool = False
    wants_client: bool = False
    max_body: int | None = None
    """The body size past which no further policy changes its answer."""
    queues: bool = False
    detailed: bool = False
    """Whether more than the method, the path and the peer must be read."""


class Rules:
    def __init__(self, config: LimiterConfig, tables: Tables, endpoint_names: EndpointNames) -> None:
        self.config = config
        self.policies = {name: Policy(name, config, tables) for name in config.policies}
        self.matchers = {name: Matcher(policy, n) for n, (name, policy) in enumerate(self.policies.items())}
        self.proxies = Proxies(config.trusted_proxies, config.ipv6_prefix)
        self.behind_proxies = bool(config.trusted_proxies)
        self.ipv6_prefix = config.ipv6_prefix
        identity = config.identity
        self.reads_identity = bool(identity.proxy_headers or identity.api_key_header or identity.client_from)
        self.excludes_callers = bool(config.exclude.users or config.exclude.networks)
        self._excluded_users, self._excluded_networks = set(config.exclude.users), Networks(config.exclude.networks)
        self._named_groups = {group for policy in config.policies.values() for group in policy.match.groups}
        self._endpoint_names = endpoint_names
        self._plans: dict[tuple[str, str, Templates | None], Plan] = {}
        self._tree: PathTree[Matcher | None] = PathTree()
        for matcher in self.matchers.values():
            self._tree.add(matcher.prefix, matcher)
        for path in config.exclude.paths:
            self._tree.add(path, None)

    def variants(self) -> list[Policy]:
        return [variant for policy in self.policies.values() for variant in policy.variants()]

    def plan(self, method: str, path: str, templates: Templates | None = None) -> Plan:
        plan = self._plans.get((method, path, templates))
        if plan is None:
            plan = self.make_plan(method, path, templates)
            if len(method) + len(path) <= _LONGEST_CACHED_PATH:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans = {}
                self._plans[method, path, templates] = plan
        return plan

    def make_plan(self, method: str, path: str, templates: Templates | None, only: str | None = None) -> Plan:
        """With `only`, the plan has that policy alone, whatever its path and methods."""
        method, written = method.upper(), paths.segments_of(path)
        segments = paths.without_dots(written)
        found: dict[Matcher, Sequence[str]] = {}
        excluded, pattern = False, None
        # Servers differ on whether `..` is resolved, so a policy covers both readings and an exclusion neither.
        for reading in (segments,) if segments is written else (written, segments):
            for matcher in self._tree.find(reading):
                if matcher is None:
                    excluded = segments is written
                elif (captures := matcher.captures(path, reading)) is not None:
                    found[matcher], pattern = captures, matcher.pattern or pattern
        clean = "/" + "/".join(segments)
        endpoint = (templates and (templates(path) or templates(clean))) or pattern
        if not endpoint:
            endpoint = self._endpoint_names.name(segments) if path.startswith("/") else paths.OTHER
        plan = Plan(clip(endpoint), [], excluded, method == "GET" and clean == self.config.limits_endpoint)
        for matcher in [self.matchers[only]] if only else sorted(found, key=lambda matcher: matcher.position):
            policy = matcher.policy
            if policy.on and (
                only or (not policy.config.manual and (not matcher.methods or method in matcher.methods))
            ):
                plan.matches.append((matcher, found.get(matcher, ()), max(map(matcher.cost, (segments, written)))))
                plan.wants_client |= "client" in policy.config.key
                plan.queues |= policy.queue > 0
                if policy.config.max_body is not None:
                    plan.max_body = max(plan.max_body or 0, policy.config.max_body)
                plan.detailed |= bool(policy.config.match.query) or plan.max_body is not None
        plan.detailed |= self.reads_identity
        return plan

    def address(self, request: Request) -> Address:
        peer = parse_address(request.ip, self.ipv6_prefix)
        return self.proxies.client(peer, request.forwarded_for) if request.forwarded_for else peer

    def excludes(self, request: Request, address: Address) -> bool:
        return request.user in self._excluded_users or address in self._excluded_networks

    def claims(self, plan: Plan, request: Request, address: Address) -> list[Claim]:
        claims = []
        for matcher, captures, cost in plan.matches:
            policy = matcher.policy
            if matcher.conditional and not (self.covers_caller(policy, request) and _has_query(policy, request)):
                continue
            key = policy.key_of(request, address, captures)
            if key is None:
                continue
            if len(key) > LONGEST_KEY:
                key = clip(key, LONGEST_KEY)
            if request.preflight:
                policy = policy.preflight
            elif policy.by_network:
                policy = policy.for_address(address)
            claim = Claim(policy, key, cost * request.cost)
            if request.body_size and policy.config.max_body is not None:
                claim.oversize = request.body_size > policy.config.max_body
            claims.append(claim)
        return claims

    def covers_caller(self, policy: Policy, request: Request) -> bool:
        match = policy.config.match
        if match.signed_in is not None and match.signed_in != bool(request.user):
            return False
        return not match.groups or not self._groups_of(request.groups).isdisjoint(match.groups)

    def _groups_of(self, groups: Collection[str]) -> set[str]:
        own = {groups} if isinstance(groups, str) else set(groups)
        if not self.config.groups:
            return own & self._named_groups or {DEFAULT_GROUP}
        return {next((name for name, listed in self.config.groups.items() if own.intersection(listed)), DEFAULT_GROUP)}


def _has_query(policy: Policy, request: Request) -> bool:
    wanted = policy.config.match.query
    return not wanted or {unquote_plus(pair.partition("=")[0]) for pair in request.query.split("&")}.issuperset(wanted)
