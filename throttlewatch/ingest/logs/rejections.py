"""An import's options, and the fields that a log's entry gives to an event."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from itertools import filterfalse

from throttlewatch.events import Rejection, clip
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter.policies import paths
from throttlewatch.limiter.policies.addresses import Address, Addresses, Networks
from throttlewatch.limiter.policies.proxies import Proxies
from throttlewatch.limiter.policies.ranges import NAMED_RANGES

DEFAULT_STATUS = 429
IPV6_PREFIX = 64
_MAX_CACHED_PATHS = 200_000
_PRIVATE = Networks(NAMED_RANGES["private"])


@dataclass(frozen=True)
class ImportOptions:
    service: str = "web"
    format: str | None = None
    zone: tzinfo | None = None
    statuses: tuple[int, ...] = ()
    """Those that mean a refusal, in a log that has nothing else to tell by. With none, 429."""
    trusted_proxies: list[str] = field(default_factory=list)
    replace: bool = False
    fields: dict[str, str] = field(default_factory=dict)
    """Where in a line each part of a request is."""
    ignore_unreadable: bool = False


class RejectionBuilder:
    def __init__(self, options: ImportOptions) -> None:
        self.service = options.service
        self.statuses = frozenset(options.statuses or [DEFAULT_STATUS])
        self.assumed_status = options.statuses[0] if len(options.statuses) == 1 else 0
        self._addresses = Addresses(IPV6_PREFIX)
        self._proxies = Proxies(options.trusted_proxies, self._addresses)
        self._trusts_any = bool(options.trusted_proxies)
        self._names = paths.EndpointNames()
        self._endpoints: dict[str, str] = {}

    def endpoints(self, refused: Iterable[Entry], other_paths: Iterable[str] = ()) -> dict[str, str]:
        """The endpoint of each path. Names are capped, so refused paths get them first, and then the busiest."""
        if len(self._endpoints) > _MAX_CACHED_PATHS:
            self._endpoints = {}
        for some in ([entry.path for entry in refused], other_paths):
            for path, _ in Counter(filterfalse(self._endpoints.__contains__, some)).most_common():
                segments = paths.without_dots(paths.segments_of(path))
                self._endpoints[path] = self._names.name(segments) if path.startswith("/") else paths.OTHER
        return self._endpoints

    def caller(self, entry: Entry) -> Address:
        address = self._addresses[entry.ip]
        return self._proxies.client(address, entry.forwarded_for) if entry.forwarded_for else address

    def is_proxy(self, ip: str) -> bool:
        return bool(ip) and self._proxies.trusts(self._addresses[ip])

    def is_unlisted_proxy(self, entry: Entry) -> bool:
        """Whether a private peer forwarded the request, and no proxy is trusted."""
        return bool(entry.forwarded_for) and not self._trusts_any and self._addresses[entry.ip] in _PRIVATE

    def build(self, entry: Entry, source: str, seq: int, policy: str, status: int, endpoint: str = "") -> Rejection:
        """With no `endpoint`, `endpoints` has seen the entry."""
        address = self.caller(entry)
        user = entry.user and clip(entry.user.strip())
        if user:
            client, kind = user, "user"
        elif entry.api_key:
            client, kind = clip(entry.api_key), "api_key"
        else:
            client, kind = address.key, "ip"
        return Rejection(
            v=1,
            source=source,
            seq=seq,
            ts=datetime.fromtimestamp(entry.epoch_seconds, UTC),
            service=self.service,
            policy=clip(entry.policy) if entry.policy else policy,
            enforced=entry.enforced,
            endpoint=endpoint or self._endpoints[entry.path],
            client=client,
            client_kind=kind,
            status=status,
            retry_after=entry.retry_after_seconds,
            method=clip(entry.method, 32),
            path=clip(entry.path),
            ip=address.text,
            user=user,
            forwarded_for=entry.forwarded_for and clip(entry.forwarded_for),
            user_agent=clip(entry.user_agent),
            request_id=entry.request_id and clip(entry.request_id),
            algorithm=entry.algorithm and clip(entry.algorithm),
        )
