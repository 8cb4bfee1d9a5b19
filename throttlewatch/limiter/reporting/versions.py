"""Tells the server which version of the policy file a process enforces, and since when."""

import logging
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from throttlewatch.events import MAX_LINE_BYTES, POLICY_REPORT_SECONDS, PolicyReport, clip
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.text import fold

log = logging.getLogger("throttlewatch.limiter")

REPORTED_KEYS = {"mode", "policies", "networks", "groups", "exclude", "identity", "ignore_path_case"}
REPORTED_KEYS |= {"trusted_proxies", "client_address_header", "ipv6_prefix", "nat64_prefixes"}
"""What decides a caller's limit. A new key is not sent until it is listed, so no URL's password can be."""


def user_digest(user: str) -> str:
    """What stands for an excluded user in a report, so that reports name nobody."""
    return fingerprint(fold(user))


def policy_report(config: LimiterConfig, source: str, seq: int, since: float) -> PolicyReport:
    """The report of a version that takes effect at `since`, in epoch seconds."""
    keys = config.model_dump(mode="json", include=REPORTED_KEYS, exclude_defaults=True)
    if config.exclude.users:
        keys["exclude"]["users"] = list(map(user_digest, config.exclude.users))
    time, text = datetime.fromtimestamp(since, UTC), msgspec.json.encode(keys).decode()
    report = PolicyReport(1, source, seq, time, config.service, time, config.release, clip(config.profile or ""), text)
    if len(msgspec.json.encode(report)) > MAX_LINE_BYTES - 1024:
        log.warning("The policies are too large for one event, so the server cannot show them or their changes.")
        report.config = ""
    return report


class VersionReporter:
    """`apply` may be called on any thread."""

    def __init__(self, config: LimiterConfig) -> None:
        self._config = config
        self._applied: deque[tuple[LimiterConfig, float]] = deque()
        self.new_run()

    def new_run(self) -> None:
        self._began: float | None = None
        self._latest: PolicyReport | None = None

    def apply(self, config: LimiterConfig, now: float) -> None:
        self._applied.append((config, now))

    def begin(self, began: float) -> None:
        """Only a run's first call counts."""
        if self._began is None:
            self._began = began
            while self._applied and self._applied[0][1] <= began:
                self._config = self._applied.popleft()[0]

    def due(self, source: str, seq: Iterator[int], now: float, final: bool) -> Iterator[PolicyReport]:
        """The latest is repeated, so that it outlasts retention and its own loss."""
        if self._began is None:
            return
        if self._latest is None:
            self._latest = policy_report(self._config, source, next(seq), self._began)
            yield self._latest
        while self._applied:
            self._config, since = self._applied.popleft()
            self._latest = policy_report(self._config, source, next(seq), since)
            yield self._latest
        if final or abs(now - self._latest.ts.timestamp()) >= POLICY_REPORT_SECONDS:
            time = datetime.fromtimestamp(now, UTC)
            self._latest = msgspec.structs.replace(self._latest, seq=next(seq), ts=time, final=final)
            yield self._latest
