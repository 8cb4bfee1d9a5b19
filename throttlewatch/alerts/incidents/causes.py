"""Why callers were refused. Only the assessment says who is abusive."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf

from throttlewatch.alerts.incidents import sentences
from throttlewatch.alerts.incidents.changes import change_behind
from throttlewatch.alerts.incidents.sentences import key_of
from throttlewatch.alerts.incidents.situation import LATELY_MS, MORE, SCENE_MS, Situation
from throttlewatch.analytics.queries.alerting.scenes import Leader
from throttlewatch.state.records import Finding

_BUSY = 60
"""With so many refusals a minute, a few minutes tell as much as a quarter of an hour."""


def for_caller(own: Situation, label: str, value: str) -> Finding:
    """For an alert that names a caller, and so has only that caller in its own scene."""
    scene, caller = own.scene, own.scene.leaders[0]
    [lately] = own.traffic((own.until - LATELY_MS, own.until))
    since = own.until - (LATELY_MS if lately.requests - lately.admitted > _BUSY else SCENE_MS)
    [wider] = own.scenes((since, own.until))
    now = replace(own, since=since, scene=wider) if wider.refusals else own
    if scene.key_kind == "target" or (label.startswith("ip") and 2 * caller.refusals <= scene.refusals):
        caller = caller._replace(refusals=scene.refusals, name=value, client="")
    if scene.key_kind not in ("global", "target"):
        return _of_caller(now, caller, own.since)
    [assessed] = now.assess([caller], own.since)  # Others can have spent that budget.
    return sentences.of_logins(scene.service, [assessed]) if assessed.is_guessing else for_scene(now)


def for_scene(now: Situation, left_out: Collection[str] = ()) -> Finding:
    """The cause of most of its refusals, if no other comes near. Its rule did not count the callers `left_out`."""
    scene = now.scene
    if scene.key_kind == "target":
        return _of_locks(now)
    leaders = [one for one in scene.leaders if one.name not in left_out] or list(scene.leaders)
    total = scene.refusals - sum(one.refusals for one in scene.leaders if one not in leaders)
    if scene.address and 2 * scene.from_one_address > total > 2 * leaders[0].refusals and total == scene.refusals:
        leaders = [leaders[0]._replace(refusals=scene.from_one_address, name=scene.address, client="")]
    heavy = [one for one in leaders[:4] if 8 * one.refusals >= total]
    now.assess(heavy)  # All at once.
    parts = [(_of_caller(now, one), one.refusals) for one in heavy]
    if 4 * (rest := total - sum(one.refusals for one in heavy)) >= total:
        parts.append((_of_crowd(now, leaders[len(heavy) :]), rest))
    findings, shares = {one.key: one for one, _ in reversed(parts)}, Counter[str]()
    for finding, refusals in parts:
        shares[finding.key] += refusals
    (first, most), *others = shares.most_common()
    if 2 * most > total and not any(3 * n > total and findings[key].cause != "unknown" for key, n in others):
        return findings[first]
    return sentences.of_mixed(now, related=[key for key, refusals in shares.items() if 5 * refusals >= total])


def _of_caller(now: Situation, caller: Leader, since: int | None = None) -> Finding:
    scene = now.scene
    if caller.client and now.is_crowd and not (scene.on_accounts or now.stands_out(caller)):
        if change := change_behind(now, caller):
            return sentences.of_change(now, change)
        return _of_crowd(now, scene.leaders)
    [assessed] = now.assess([caller], since)
    if assessed.is_guessing:
        return sentences.of_logins(scene.service, [assessed])
    verdict, is_own_doing = assessed.verdict, bool(assessed.pace.main) or not (now.is_crowd and now.enforced)
    stands_out = is_own_doing and now.stands_out(caller)
    is_shared = verdict == "shared" and scene.key_kind in ("ip", "auto", "") and not caller.client
    is_apart = stands_out and (is_shared or verdict == "runaway" or assessed.floods_anonymously)
    flood = (assessed.pace.times_limit or inf) if is_apart else 0
    if change := change_behind(now, caller, flood):
        return sentences.of_change(now, change)
    # One that was within its limit before all asked for more now sends at most so many times that limit.
    is_swept = bool((rise := now.rise()) and rise.others > 1 and flood <= 2 * rise.times)
    if rise and is_swept and rise.is_broad and scene.callers >= 2:
        return sentences.of_growth(now, rise)
    if assessed.floods_anonymously:
        return sentences.of_scraping(now, [assessed], caller if stands_out or not now.is_crowd else None)
    if now.is_crowd and not is_apart and 3 * now.refusals_of(caller) <= 2 * scene.refusals:
        crowd = _of_crowd(now, scene.leaders)
        if crowd.cause != "unknown" or not stands_out:
            return crowd
    related = (
        []
        if is_apart and not is_swept and (flood > 6 or (rise and rise.is_broad))
        else [key_of("growth", scene.service)]
    )
    if is_shared:
        return sentences.of_caller(now, "shared-address", caller, assessed, related)
    related += [] if now.is_crowd else sentences.keys_of_deploys(now, caller)
    if caller.client or verdict == "runaway":
        return sentences.of_caller(now, "one-caller", caller, assessed, related)
    related += [key_of("logins" if assessed.evidence.accounts else "scraping", scene.service)]
    return sentences.of_caller(now, "unknown", caller, assessed, related)


def _of_crowd(now: Situation, leaders: Sequence[Leader]) -> Finding:
    """A few of its `leaders` stand for the rest."""
    scene = now.scene
    assessed = now.assess([one for one in leaders if not one.client][:3]) if now.is_anonymous else []
    verdicts = Counter("guessing" if one.is_guessing else "flooding" * one.floods_anonymously for one in assessed)
    most = next((verdict for verdict, count in verdicts.items() if 2 * count > len(assessed)), "")
    if most == "guessing":
        return sentences.of_logins(scene.service, assessed)
    if change := change_behind(now):
        return sentences.of_change(now, change)
    rise = now.rise()
    if rise and rise.is_broad:
        return sentences.of_growth(now, rise)
    if most == "flooding":
        return sentences.of_scraping(now, assessed)
    if not (now.is_crowd and rise and rise.times >= MORE and rise.is_served):
        return sentences.of_mixed(now, rise)
    # People who arrive are mostly served. A fleet that comes to scrape dwarfs them, and is refused from the start.
    has_people = scene.on_accounts or 2 * sum(one.evidence.user_agents > 2 for one in assessed) > len(assessed)
    if now.is_anonymous and not has_people and rise.lost > 0.1 and rise.times > 5:
        return sentences.of_scraping(now, assessed)
    return sentences.of_mixed(now, rise) if rise.lost > 0.1 and rise.times > 100 else sentences.of_growth(now, rise)


def _of_locks(now: Situation) -> Finding:
    """Rules on logins say if this is an attack. An account that used to log in from there is a known caller."""
    account = now.scene.leaders[0]
    if 2 * account.refusals <= now.scene.refusals or not account.ip:
        return sentences.of_mixed(now)
    [assessed] = now.assess([account._replace(name=account.ip)])
    return sentences.of_account(now, account, bool(assessed.evidence.people and not assessed.evidence.accounts))
