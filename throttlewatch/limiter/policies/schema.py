"""The policy file: its keys, their bounds, profiles and environment overrides."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.config.yaml_file import ConfigError, read_yaml
from throttlewatch.events import BLOCKED
from throttlewatch.events.delivery import check_destination
from throttlewatch.limiter.policies import values
from throttlewatch.limiter.policies.environment import with_overrides
from throttlewatch.limiter.policies.store_url import parse_store_url
from throttlewatch.limiter.policies.values import Amount, HeaderName, Limit, Many, Name, Network, PathPattern, Seconds

__all__ = ["ConfigError", "LimiterConfig", "MatchConfig", "PolicyConfig", "json_schema", "load_config"]

KEY_PARTS = ("ip", "user", "client", "api_key", "auto", "global", "target", "captures")
DEFAULT_GROUP, DEFAULT_SERVICE = "default", "app"
FIXED_AT_START = ("service", "events", "overrides", "store", "store_timeout", "lease", "snapshot_seconds")

_Word = BeforeValidator(values.word)
Mode = Annotated[Literal["enforce", "log_only", "off"], _Word]
AlgorithmName = Annotated[Literal["fixed_window", "sliding_window", "token_bucket", "concurrency"], _Word]
Status = Annotated[int, Field(ge=400, le=599)]


def _refuse(place: tuple[str, ...], cause: str) -> NoReturn:
    """Fail validation at a key below the model that is being checked."""
    raise ValidationError.from_exception_data(
        "limits", [{"type": "value_error", "loc": place, "input": None, "ctx": {"error": cause}}]
    )


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_keys_are_absent(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return data


class MatchConfig(_Section):
    """Which requests a policy covers. Every condition that is given must hold."""

    path: PathPattern | None = None
    """A prefix of whole segments. `{name}` captures one segment."""
    regex: values.Regex | None = None
    """A regular expression over the whole decoded path."""
    methods: Many[values.Method] = []
    """GET covers HEAD too."""
    query: Many[str] = []
    """Names that must all be in the query."""
    groups: Many[str] = []
    """The caller is in one of these. `default` stands for callers in no named group."""
    signed_in: bool | None = None
    """True for callers with a user, false for anonymous ones."""

    @property
    def capture_names(self) -> list[str]:
        """A name for each captured value, in order. Unnamed groups of a regex go by their number."""
        if self.regex is None:
            return re.findall(r"\{(\w+)\}", self.path or "")
        pattern = re.compile(self.regex)
        names = {number: name for name, number in pattern.groupindex.items()}
        return [names.get(number, str(number)) for number in range(1, pattern.groups + 1)]

    @property
    def as_regex(self) -> str:
        """The paths that match, as a regular expression."""
        segments = ["[^/]+" if part[0] == "{" else re.escape(part) for part in (self.path or "").split("/") if part]
        return self.regex or "".join(f"/{segment}" for segment in segments) + "(/.*)?"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path and self.regex:
            _refuse(("regex",), "give `path` or `regex`, not both")
        if len(set(self.capture_names)) < len(self.capture_names):
            _refuse(("path",), "two captures have the same name")
        return self


class PolicyConfig(_Section):
    """One limit, and the requests that it applies to."""

    limit: Limit
    """Like `30/minute`, `5/300s` or `1000/month`; for concurrency a plain number."""
    plans: values.Plans = {}
    """The limit of each plan, or `unlimited`. Callers with another plan or none have `limit`."""
    unit: Annotated[str, Field(max_length=32)] = ""
    """What it counts, such as `tokens`, if not requests. `settle` gives such a policy a request's real cost."""
    algorithm: AlgorithmName = "sliding_window"
    """How requests are counted. A limit for a month has `fixed_window`."""
    burst: Amount | None = None
    """The size of a token bucket; by default the limit."""
    match: MatchConfig = MatchConfig()
    key: Annotated[Many[str], Field(min_length=1)] = ["auto"]
    """Who shares a budget: ip, user, client, api_key, auto, global, target, captures, a capture's name, or a list."""
    manual: bool = False
    """Apply only where code names the policy, through `hit` or the FastAPI dependency."""
    mode: Mode | None = None
    """Wins over the file's mode."""
    status: Status = 429
    """The status of a refusal."""
    queue: Annotated[int, Field(ge=0, le=10_000)] = 0
    """How many requests of one key may wait for their turn, in each process."""
    max_wait: Annotated[Seconds, Field(gt=0, le=3600)] = 60.0
    """The longest wait in the queue."""
    costs: dict[PathPattern, Amount] = {}
    """What a request under each path costs, where that is not 1."""
    count: Annotated[Literal["all", "failures"], _Word] = "all"
    """With `failures`, a request that succeeds is refunded."""
    failure_statuses: Many[Annotated[int, Field(ge=100, le=599)]] = []
    """The responses that the middleware takes for failures; by default 400 and above."""
    networks: dict[str, Limit] = {}
    """Another limit for callers from each named network."""
    max_body: Annotated[int, Field(ge=0, le=2**24)] | None = None
    """Larger bodies, in bytes, are refused with 413."""
    on_store_error: Annotated[Literal["local", "refuse"], _Word] = "local"
    """While Redis is unavailable: count on this host, or refuse every request."""

    @model_validator(mode="before")
    @classmethod
    def _month_is_a_fixed_window(cls, data: Any) -> Any:
        with suppress(ValueError, TypeError, KeyError):  # The fields' own checks report these.
            limits = map(values.parse_allowance, [data["limit"], *dict(data.get("plans") or {}).values()])
            if data.get("algorithm") is None and any(limit.period == MONTH_SECONDS for limit in limits):
                return {**data, "algorithm": "fixed_window"}
        return data

    @field_validator("key")
    @classmethod
    def _normalize_key(cls, key: list[str], info: ValidationInfo) -> list[str]:
        """`IP` is `ip`, `API-Key` is `api_key`, and `client+ip`, as events write it, is both."""
        captures = info.data["match"].capture_names if "match" in info.data else []
        known = {values.word(name): name for name in (*captures, *KEY_PARTS)}
        parts = [part.strip() for item in key for part in item.split("+")]
        return [part if part in captures else known.get(values.word(part), part) for part in parts]

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        concurrent = self.algorithm == "concurrency"
        by_network = [(("networks", name), rate) for name, rate in self.networks.items()]
        by_plan = [(("plans", name), rate) for name, rate in self.plans.items() if rate.amount != values.UNLIMITED]
        for place, rate in [(("limit",), self.limit), *by_network, *by_plan]:
            if concurrent and rate.period:
                _refuse(place, "a concurrency limit is a plain number, with no period")
            if not concurrent and not rate.period:
                _refuse(place, f"needs a period, like {rate.amount}/minute, or else `algorithm: concurrency`")
            if rate.period == MONTH_SECONDS and self.algorithm != "fixed_window":
                _refuse(place, "a calendar month needs `algorithm: fixed_window`; for a rolling one, write 30d")
        if self.burst and self.algorithm != "token_bucket":
            _refuse(("burst",), "only `algorithm: token_bucket` has a burst")
        if concurrent and (self.costs or self.count == "failures"):
            _refuse(("costs" if self.costs else "count",), "a concurrency policy gives every request one slot")
        if self.failure_statuses and self.count != "failures":
            _refuse(("failure_statuses",), "needs `count: failures`")
        for path, cost in self.costs.items():
            if cost > max([self.burst or self.limit.amount, *(rate.amount for rate in self.plans.values())]):
                _refuse(("costs", path), "costs more than the whole budget, so it could never be admitted")
        return self

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        captures = self.match.capture_names
        for part in self.key:
            if part not in KEY_PARTS and part not in captures:
                _refuse(("key",), f"`{part}` is not one of {', '.join(KEY_PARTS)}, nor a capture of `match`")
            if part in KEY_PARTS and part in captures:
                _refuse(("key",), f"`{part}` is both a kind of key and a capture; rename the capture")
        if "captures" in self.key and not captures:
            _refuse(("key",), "`match` captures nothing")
        if "global" in self.key and len(self.key) > 1:
            _refuse(("key",), "`global` stands alone")
        return self


class ExcludeConfig(_Section):
    """Requests that are neither limited nor counted."""

    paths: Many[PathPattern] = []
    users: Many[str] = []
    networks: Many[Network] = []


class IdentityConfig(_Section):
    """Where the middleware looks for who is calling. Everything is off until named."""

    user_header: HeaderName | None = None
    """Believed only from a trusted proxy."""
    groups_header: HeaderName | None = None
    """Believed only from a trusted proxy."""
    client_header: HeaderName | None = None
    """Believed only from a trusted proxy."""
    plan_header: HeaderName | None = None
    """Believed only from a trusted proxy."""
    api_key_header: HeaderName | None = None
    """The header in which callers send their API key."""
    client_from: Many[Annotated[Literal["basic", "query", "form"], _Word]] = []
    """Where a caller may state its client id, in order."""
    client_parameter: str = "client_id"
    """The client id's name in a query or a form."""

    @property
    def proxy_headers(self) -> list[str]:
        names = "user_header", "groups_header", "client_header", "plan_header"
        return [name for name in names if getattr(self, name)]


class LimiterConfig(_Section):
    """A Throttlewatch policy file."""

    service: Annotated[str, Field(min_length=1, max_length=256)] = DEFAULT_SERVICE
    """The application's name in events, in Redis keys and for its quotas."""
    release: Annotated[str, Field(max_length=256), BeforeValidator(values.version)] = ""
    """The application's version. Charts show when it changes."""
    mode: Mode = "enforce"
    """For policies with no mode of their own."""
    events: Annotated[str | None, Field(repr=False)] = None
    """An http(s):// or kafka:// URL, or a file path. With `off`, or without it, nothing is sent."""
    overrides: Annotated[str | None, Field(repr=False)] = None
    """The http(s):// URL of the server that hands out overrides, or `off`. By default `events`, if that is HTTP."""
    observe: bool = True
    """Whether the middleware records the 429s of the application, and of its other limiters."""
    snapshot_seconds: Annotated[int, Field(ge=1, le=60)] = 10
    """The interval of request counts. It divides 60."""
    store: Annotated[str, Field(repr=False)] = "host"
    """`host` for the workers of one server, `memory` for each process alone, or the URL of Redis or Valkey."""
    store_timeout: Annotated[Seconds, Field(ge=0.001, le=30)] = 0.25
    """The longest wait for Redis or for another worker. After it, a host or a worker counts by itself."""
    lease: Annotated[Seconds, Field(ge=1, le=3600)] = 15.0
    """How long a dead worker's concurrency slots stay taken in Redis."""
    max_keys: Annotated[int, Field(ge=100, le=10**8)] = 250_000
    """The most keys that one policy keeps in memory."""
    trusted_proxies: values.Proxies | None = None
    """Networks (also `private`, `cloudflare`, `fastly`, `unix`), or a number of hops. `[]` if there is no proxy."""
    client_address_header: HeaderName = "x-forwarded-for"
    """The one header in which trusted proxies give the caller's address."""
    nat64_prefixes: Many[values.Nat64Prefix] = []
    """The prefixes of your own translators from IPv4 to IPv6. The standard ones need no mention."""
    ipv6_prefix: Annotated[int, Field(ge=16, le=128)] = 64
    """IPv6 addresses that share this many bits share a budget."""
    ignore_path_case: bool = False
    """Whether policies cover a path in any letter case. Unless the file says otherwise, they do in the gate."""
    identity: IdentityConfig = IdentityConfig()
    exclude: ExcludeConfig = ExcludeConfig()
    networks: dict[Name, Many[Network]] = {}
    """Named networks, for a policy's `networks`."""
    groups: dict[str, Many[str]] = {}
    """Limit groups, in order. A caller belongs to the first that lists one of the caller's own groups."""
    headers: Many[Annotated[Literal["ratelimit", "x-ratelimit"], BeforeValidator(values.lower_case)]] = [
        "ratelimit",
        "x-ratelimit",
    ]
    """The families of response headers to send."""
    cors_origins: Many[str] = ["*"]
    """Origins whose scripts may read a refusal. Only those listed by name may do so with cookies."""
    limits_endpoint: PathPattern | None = None
    """A path at which callers read their live limits."""
    policies: dict[Name, PolicyConfig]
    """Every policy that matches a request must admit it."""
    profile: str | None = None
    """The profile in force."""
    profiles: dict[str, dict[str, Any]] = {}
    """Named sets of changes to this file."""

    @field_validator("events")
    @classmethod
    def _check_events(cls, url: str | None) -> str | None:
        if not url or url.lower() == "off":
            return None
        check_destination(url)
        return url

    @field_validator("overrides")
    @classmethod
    def _check_overrides(cls, url: str | None) -> str | None:
        if not url or url.lower() == "off":
            return url.lower() if url else None
        if not _is_http(url):
            raise ValueError("write `off`, or the server's URL, such as http://127.0.0.1:8429")
        check_destination(url)
        return url

    @property
    def overrides_url(self) -> str | None:
        url = self.overrides or self.events
        return url if url and _is_http(url) else None

    @field_validator("store")
    @classmethod
    def _check_store(cls, url: str) -> str:
        if url.lower() in ("host", "memory"):
            return url.lower()
        parse_store_url(url)
        return url

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 60 % self.snapshot_seconds:
            _refuse(("snapshot_seconds",), "must divide 60")
        if self.identity.proxy_headers and (isinstance(self.trusted_proxies, int) or not self.trusted_proxies):
            cause = "any caller can send this header, so `trusted_proxies` must list the proxy's networks"
            _refuse(("identity", self.identity.proxy_headers[0]), cause)
        if BLOCKED in self.policies:
            _refuse(("policies", BLOCKED), "events give this name to blocked requests; rename the policy")
        for name, policy in self.policies.items():
            for network in policy.networks.keys() - self.networks.keys():
                _refuse(("policies", name, "networks", network), "the top-level `networks` has no such name")
            for group in policy.match.groups:
                if self.groups and group not in self.groups and group != DEFAULT_GROUP:
                    _refuse(("policies", name, "match", "groups"), f"the top-level `groups` has no `{group}`")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _apply_profile(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Every profile is checked now, so that none fails on the day it is needed."""
        if not isinstance(data, Mapping) or not (data.get("profile") or data.get("profiles")):
            return validate(data)
        plain = {**data, "profile": None, "profiles": None}
        base = validate(data)
        for name, changes in base.profiles.items():
            for key in changes.keys() & {"profile", "profiles", *FIXED_AT_START}:
                _refuse(("profiles", name, key), "a profile cannot change this")
            try:
                cls.model_validate(values.merged(plain, changes))
            except ValidationError as error:
                problems: list[Any] = [{**item, "loc": ("profiles", name, *item["loc"])} for item in error.errors()]
                raise ValidationError.from_exception_data("limits", problems) from None
        if not base.profile:
            return base
        if base.profile not in base.profiles:
            _refuse(("profile",), f"no such profile; the file has: {', '.join(base.profiles) or 'none'}")
        return validate(values.merged(data, base.profiles[base.profile]))


def load_config(path: str | Path, environ: Mapping[str, str] = os.environ) -> LimiterConfig:
    """Read a policy file, with its environment overrides and its profile applied. Raises `ConfigError`."""
    return with_overrides(read_yaml(path), environ).validate(LimiterConfig)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a policy file, for editors."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **LimiterConfig.model_json_schema()}
