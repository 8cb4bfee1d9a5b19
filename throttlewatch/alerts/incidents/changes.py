"""Which change, if any, the refusals began with."""

from math import inf

from throttlewatch.alerts.incidents.inquiry import CHANGES_MS
from throttlewatch.alerts.incidents.situation import AT_ONCE_MS, LATELY_MS, MORE, SCENE_MS, Situation, pace
from throttlewatch.analytics.queries.alerting.scenes import Leader, Scene
from throttlewatch.analytics.queries.changes import DEPLOYS, ROLLOUT_MS, Change
from throttlewatch.caller_limits import only_gives_room
from throttlewatch.times import HOUR_MS, MINUTE_MS, to_milliseconds

_DEPLOYS_MS, _FIRST_MS = 6 * HOUR_MS, 8 * MINUTE_MS


def change_behind(now: Situation, caller: Leader | None = None, flood: float = 0) -> Change | None:
    """A tighter limit comes first, and then the earliest deploy. A caller that sends `flood` times its limit, far more
    than any other, is put down to a change only on better evidence."""
    scene = now.scene
    changes = [
        one
        for one in now.inquiry.changes
        if one.service in ("", scene.service) and one.policy in ("", scene.policy) and one.kind != "profile"
        if 0 < now.until - to_milliseconds(one.ts) <= (_DEPLOYS_MS if one.kind in DEPLOYS else CHANGES_MS)
    ]
    tighter = [one for one in reversed(changes) if one.kind not in DEPLOYS and _room_lost(now, one)]
    for change in tighter + [one for one in changes if one.kind in DEPLOYS]:
        at = to_milliseconds(change.ts)
        [before] = now.scenes((at - SCENE_MS, at))
        if caller and (earlier := before.leader(caller.name)) and 3 * pace(earlier, at) > pace(caller, now.until):
            continue
        if change in tighter and _fits(now, change, before, caller, flood):
            return change
        following = min(
            (time for one in changes if (time := to_milliseconds(one.ts)) > at + MINUTE_MS), default=now.until
        )
        first = at, min(at + _FIRST_MS, following)
        is_prompt = not (flood and caller) or (caller and at <= caller.first_ms <= at + AT_ONCE_MS)
        if change in tighter:
            if not flood and _crowd_began(now, first, before):
                return change
        elif _began_with_deploy(now, first, before, 0 if is_prompt else flood, caller):
            return change
    return None


def deploys_before(now: Situation, caller: Leader) -> list[Change]:
    """Those that may still have been rolling out when it was first refused."""
    own = (one for one in now.inquiry.changes if one.kind in DEPLOYS and one.service in ("", now.scene.service))
    return [one for one in own if 0 <= caller.first_ms - to_milliseconds(one.ts) <= ROLLOUT_MS]


def _room_lost(now: Situation, change: Change) -> float:
    """The requests a minute that a caller has lost by it and still lacks. It is infinite if that is not known."""
    if change.kind == "mode":
        return inf if change.after == ("enforce" if now.enforced else "log_only") else 0
    if change.setting != "limit" or not change.before:
        return 0 if (limit := now.rate(now.until)) and only_gives_room(change, limit) else inf
    if not ((old := now.rate(to_milliseconds(change.ts) - 1)) and (new := now.rate(now.until))):
        return 0
    lost = 60 * (old[0] / old[1] - new[0] / new[1]) if old[1] and new[1] else 0
    return lost if lost > 0 else inf if new[0] < old[0] else 0


def _fits(now: Situation, change: Change, before: Scene, caller: Leader | None, flood: float) -> bool:
    """Whether the old limit would have let it through, or else it was refused as soon as that changed."""
    if not (caller or _has_risen(before, now.scene, now.until - now.since)):
        return False
    typical, lost = caller or now.scene.leaders[len(now.scene.leaders) // 2], _room_lost(now, change)
    if typical.refusals * MINUTE_MS / max(typical.last_ms - typical.first_ms, MINUTE_MS) <= lost < inf:
        return True
    wait_ms = typical.first_ms - to_milliseconds(change.ts)
    return bool(change.policy) and 0 <= wait_ms <= (MINUTE_MS if flood else SCENE_MS if lost == inf else AT_ONCE_MS)


def _hours_since(now: Situation, at: int) -> list[tuple[int, int]]:
    return [(time, time + SCENE_MS) for time in range(at + HOUR_MS, now.until - SCENE_MS, HOUR_MS)]


def _crowd_began(now: Situation, first: tuple[int, int], before: Scene) -> bool:
    """Whether many more were refused in the `first` minutes, and have been ever since."""
    at, end = first
    return (
        _has_risen(before, now.scene, now.until - max(now.since, at))
        and _has_risen(before, now.scenes(first)[0], end - at)
        and all(_has_risen(before, one, SCENE_MS) for one in now.scenes(*_hours_since(now, at)))
    )


def _began_with_deploy(
    now: Situation, first: tuple[int, int], before: Scene, flood: float, caller: Leader | None
) -> bool:
    """Whether callers began to ask for more, or to be refused, with it and not earlier.

    A caller that was within its limit sends no more times that limit than requests have risen, unless by itself.
    """
    at, end = first
    periods = (at - 3 * SCENE_MS, at - SCENE_MS), (at - LATELY_MS, at), (max(at, end - LATELY_MS), end)
    long_before, just_before, after, *since = now.traffic(*periods, *_hours_since(now, at))
    chance = 2.5 if before.heavy in (1, 2) else MORE  # A caller or two can have raised it, too.
    if long_before.admitted and just_before.admitted > chance * long_before.admitted + 10:
        return False
    rise = now.rise(just_before)
    if flood and not (rise and flood <= 1.5 * rise.times and caller and caller.first_ms <= at + ROLLOUT_MS):
        return False
    has_risen = all(one.admitted > MORE * just_before.admitted for one in (after, *since))
    if has_risen and rise and (rise.is_broad or _has_risen(before, now.scene, now.until - max(now.since, at))):
        return True
    return _crowd_began(now, first, before)


def _has_risen(before: Scene, after: Scene, length_ms: int) -> bool:
    """Whether far more refusals across callers fall in `length_ms` than did in as long before."""
    return after.callers >= 3 and after.spread >= 3 * before.spread * length_ms / SCENE_MS + 10
