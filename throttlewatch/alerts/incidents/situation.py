"""What can be measured around an alert on refusals."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from throttlewatch.alerts.incidents.inquiry import ENFORCED, LOG_ONLY, Inquiry
from throttlewatch.alerts.ranges import floor
from throttlewatch.analytics.queries.alerting.scenes import Leader, Scene, Traffic
from throttlewatch.overrides.assessment import Assessment, Subject
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, to_time

SCENE_MS, AT_ONCE_MS, LATELY_MS = 15 * MINUTE_MS, 3 * MINUTE_MS, 5 * MINUTE_MS
MORE = 1.3
"""So many times the requests is more than chance."""
_ENOUGH = 600  # Refusals.
_USUAL_MS = (30 * MINUTE_MS, HOUR_MS, 3 * HOUR_MS, DAY_MS, 7 * DAY_MS)


class Rise(NamedTuple):
    """In a policy's requests, leaving out the refusals of the two most refused callers."""

    times: float
    is_served: bool  # No fewer are admitted, so the rise is not of retries alone.
    others: float  # Callers who are hardly refused are admitted at least so many times what all were.
    lost: float  # The share of the added requests that is refused.

    @property
    def is_broad(self) -> bool:
        return self.others > MORE


@dataclass(frozen=True)
class Situation:
    """The `scene` of one policy from `since` up to `until`."""

    inquiry: Inquiry
    enforced: bool
    since: int
    until: int
    scene: Scene

    def scenes(self, *periods: tuple[int, int]) -> list[Scene]:
        name, group = ENFORCED if self.enforced else LOG_ONLY, (self.scene.service, self.scene.policy)
        return self.inquiry.scenes(*((name, (group, *period)) for period in periods))

    def traffic(self, *periods: tuple[int, int]) -> list[Traffic]:
        group = self.scene.service, self.scene.policy
        return self.inquiry.traffic(*((ENFORCED, (group, *period)) for period in periods))

    def assess(self, callers: Iterable[Leader], since: int | None = None) -> list[Assessment]:
        """From `since`, or else for the last hour unless the scene tells enough. An anonymous one is its address."""
        starts = ((one, since or (self.since if one.refusals > _ENOUGH else self.until - HOUR_MS)) for one in callers)
        return self.inquiry.assessments(*(Subject("client", one.name, start, self.until) for one, start in starts))

    def rate(self, at: int) -> tuple[int, float] | None:
        """The policy's own limit: an amount, and its period in seconds."""
        version = self.inquiry.policies.at(self.scene.service, to_time(at))
        policy = version and version.policies.by_name.get(self.scene.policy)
        return policy.config.limit if policy else None

    @property
    def is_reported(self) -> bool:
        version = self.inquiry.policies.at(self.scene.service, to_time(self.until))
        return bool(version and version.is_reported)

    @property
    def is_crowd(self) -> bool:
        return self.scene.callers >= 5 and self.scene.spread >= 20

    @property
    def is_anonymous(self) -> bool:
        return 2 * self.scene.anonymous > self.scene.refusals

    def refusals_of(self, caller: Leader) -> int:
        own = one.refusals if (one := self.scene.leader(caller.name)) else 0
        return max(own, self.scene.from_one_address) if self.scene.address == caller.name else own

    def stands_out(self, caller: Leader) -> bool:
        """Whether hardly any other is refused at anything like its pace."""
        own = pace(self.scene.leader(caller.name) or caller, self.until)
        others = (one for one in self.scene.leaders if caller.name not in (one.name, one.ip))
        return sum(4 * pace(one, self.until) >= own for one in others) < 3

    def rise(self, usual: Traffic | None = None) -> Rise | None:
        """Over `usual`, or else over the quietest of some earlier times. None if no traffic is on record."""
        scene, grid = self.scene, floor(self.until, SCENE_MS)
        before = [] if usual else [(grid - ago, grid - ago + SCENE_MS) for ago in _USUAL_MS]
        lately, during, *earlier = self.traffic((self.until - LATELY_MS, self.until), (self.since, self.until), *before)
        usual = usual or min((one for one in earlier if one.requests), default=None)
        if not (usual and usual.requests):
            return None
        minutes, now = (self.until - self.since) / MINUTE_MS, max(lately, during)
        excess = sum(pace(one, self.until) for one in scene.leaders[:2]) if self.enforced else 0
        refused = max(now.requests - now.admitted - excess, 0)
        others = 0.0
        if self.enforced and now.admitted > MORE * usual.admitted and (rate := self.rate(self.until)) and rate[1]:
            limit, period = max(rate[0], *(one.limit for one in scene.leaders)), rate[1] / 60
            # A fleet's newest members have been served, and not yet refused.
            newcomers = scene.callers + scene.heavy if self.is_anonymous and self.is_crowd else 0
            for traffic, length in ((during, minutes), (lately, LATELY_MS / MINUTE_MS)):
                busy = min(scene.heavy_ms / MINUTE_MS, scene.heavy * length) / period
                theirs = limit * (scene.heavy + busy + newcomers) * (1.3 if newcomers else 1)
                others = max(others, (traffic.admitted - (theirs + 20) / length) / max(usual.admitted, 1))
        added = max(now.admitted + refused - usual.admitted, 1)
        return Rise((now.admitted + refused) / usual.requests, now.admitted >= usual.admitted, others, refused / added)


def pace(caller: Leader, until: int) -> float:
    """Refusals a minute, since its first."""
    return MINUTE_MS * caller.refusals / max(until - caller.first_ms, AT_ONCE_MS)
