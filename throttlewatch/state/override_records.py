"""What the tables of overrides take and return. Loads no database library."""

from dataclasses import dataclass
from datetime import datetime

from throttlewatch.events.overrides import OverrideAction, OverrideEntry


@dataclass(frozen=True)
class Override:
    """It names one of `client`, `ip` and `target`. With no `service`, it holds for all."""

    id: str
    action: OverrideAction
    client: str
    ip: str
    target: str
    service: str
    policy: str
    limit: str
    reason: str
    created_by: str
    created_at: datetime
    expires_at: datetime
    """For a reset, when limiters that have not heard of it no longer will."""
    alert: str = ""
    """The id of the alert that it answers."""
    rule: str = ""
    """The rule that made it, if no person did."""
    ended_by: str = ""
    """Who ended it early, at `expires_at`."""
    keys: tuple[tuple[str, str], ...] = ()
    change: int = 0
    """The number of its latest change in the feed."""

    @property
    def subject(self) -> dict[str, str]:
        return {name: value for name in ("client", "ip", "target") if (value := getattr(self, name))}

    def entry(self) -> OverrideEntry:
        return OverrideEntry(
            id=self.id,
            action=self.action,
            expires_at=self.expires_at.timestamp(),
            policy=self.policy,
            limit=self.limit,
            keys=self.keys,
            client=self.client,
            ip=self.ip,
            target=self.target,
        )


@dataclass(frozen=True)
class Follower:
    """A limiter process that fetches overrides, as it last reported."""

    source: str
    service: str
    host: str
    pid: int
    change: int
    """It has applied every change up to this number."""
    seen_at: datetime
    trusted_proxies: list[str]
