"""The finding for each cause: its key, and its words."""

import hashlib
import math
from collections.abc import Iterable
from datetime import timedelta
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from throttlewatch.alerts.incidents.changes import deploys_before
from throttlewatch.alerts.incidents.situation import Rise, Situation
from throttlewatch.analytics.queries.alerting.scenes import Leader
from throttlewatch.analytics.queries.changes import DEPLOYS, Change
from throttlewatch.overrides.assessment import Assessment
from throttlewatch.state.records import Cause, Episode, Finding
from throttlewatch.text import counted
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS, to_milliseconds

_PLACE = "{service}/{policy}"


@lru_cache(1024)
def key_of(*parts: str) -> str:
    """A digest, so that it names nobody."""
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=8).hexdigest()


def of_health(rule: str) -> Finding:
    return Finding("pipeline", key_of("pipeline", rule))


def unexplained(*subject: str) -> Finding:
    """Its alert's own summary is all there is to say."""
    return Finding("unknown", key_of("unknown", *subject))


def of_customer(cause: Cause, alert: Episode) -> Finding:
    labels = dict(alert.labels)
    names = {"client": labels.pop("customer"), **labels}
    summary = f"On {_PLACE}, {{client}} has {alert.summary}"
    return Finding(cause, key_of(cause, *names.values()), summary, names=names, until_ms=alert.fired_at_ms)


def of_logins(service: str, assessed: Iterable[Assessment]) -> Finding:
    """All guessing at a service's logins is one attack, since a botnet cannot be told from separate attackers."""
    return Finding("attack", key_of("logins", service), names={"service": service}, attackers=_attackers(assessed))


def of_scraping(now: Situation, assessed: list[Assessment], caller: Leader | None = None) -> Finding:
    key = key_of("scraping", now.scene.service)
    if caller:
        is_doubtful = not assessed[0].may_block or bool(now.scene.key_kind and not now.is_reported)
        related = [key_of("unknown", caller.name), *(keys_of_deploys(now, caller) if is_doubtful else ())]
        finding = replace(of_caller(now, "attack", caller, assessed[0], related), key=key)
    else:
        summary = f"{now.scene.heavy or now.scene.callers:,} anonymous callers flood {_PLACE}"
        is_doubtful = not now.is_reported or 2 * len(_attackers(assessed)) < len(assessed)
        summary += "" if now.is_reported else ", unless a release that the service does not report has made them retry"
        finding = _of_many(now, "attack", key, summary, [key_of("growth", now.scene.service)])
    return replace(finding, attackers=[] if is_doubtful else _attackers(assessed), is_doubtful=is_doubtful)


def of_caller(now: Situation, cause: Cause, caller: Leader, assessed: Assessment, related: list[str]) -> Finding:
    field, name = ("client", caller.client) if caller.client else ("ip", caller.name)
    refusals = now.refusals_of(caller)
    reason = assessed.reason if now.enforced else f"would have been refused {counted(caller.refusals, 'time')}"
    summary = f"{_share(now, refusals)} come from {{{field}}}, which {reason}"
    affected = "Everyone behind that address. " * (cause == "shared-address") + _others(now, caller, refusals)
    names = {field: name, "limit": _enough(now, caller) if cause in ("one-caller", "shared-address") else ""}
    return _finding(now, cause, key_of(cause, name), summary, affected, related, names)


def of_account(now: Situation, account: Leader, is_known: bool) -> Finding:
    summary = f"{_share(now, account.refusals)} are of the locked account {{target}}"
    summary += ", from where it used to log in, as when a script has an old password" * is_known
    cause: Cause = "one-caller" if is_known else "unknown"
    related = [] if is_known else [key_of("logins", now.scene.service)]
    others = _others(now, account, account.refusals)
    return _finding(
        now, cause, key_of(cause, "account", account.name), summary, others, related, {"target": account.name}
    )


def keys_of_deploys(now: Situation, caller: Leader) -> list[str]:
    """For a caller that may be only the first that a rollout has reached."""
    return [_key_of_change(now, one) for one in deploys_before(now, caller)]


def _key_of_change(now: Situation, change: Change) -> str:
    return key_of(_cause_of(change), now.scene.service, change.text)


def _cause_of(change: Change) -> Cause:
    return "release" if change.kind in DEPLOYS else "limit-changed"


def of_change(now: Situation, change: Change) -> Finding:
    """One edit can make several changes, on several policies."""
    together = [one for one in now.inquiry.changes if abs(one.ts - change.ts) < timedelta(minutes=1)]
    key, *related = (_key_of_change(now, one) for one in (change, *together))
    what = {"release": "a release", "mark": "a marked change"}.get(change.kind, "a change of its limits")
    summary = f"{_refusals(now).capitalize()} on {_PLACE} began with {what} at {change.ts:%H:%M} UTC ({{change}})"
    names = {"change": change.text.replace(" → ", " to "), "setting": change.setting, "before": change.before}
    return _of_many(now, _cause_of(change), key, summary, related, names)


def of_growth(now: Situation, rise: Rise) -> Finding:
    summary = f"Callers send {_PLACE} {rise.times:.1f} times the usual requests, and {_no_change(now)}"
    return _of_many(now, "growth", key_of("growth", now.scene.service), summary)


def of_mixed(now: Situation, rise: Rise | None = None, related: Iterable[str] = ()) -> Finding:
    scene = now.scene
    facts = f"the most refused {_noun(now)} has {_percent(scene.leaders[0].refusals, scene.refusals)} of them"
    facts += f", requests are {rise.times:.1f} times the usual" if rise else ""
    summary = f"{_refusals(now).capitalize()} on {_PLACE} have no clear cause: {facts}, and {_no_change(now)}"
    logins = [key_of("logins", scene.service)] if 2 * scene.on_accounts > scene.refusals else []
    return _of_many(now, "unknown", key_of("unknown", scene.service, scene.policy), summary, [*related, *logins])


def _of_many(
    now: Situation,
    cause: Cause,
    key: str,
    summary: str,
    related: Iterable[str] = (),
    names: dict[str, str] | None = None,
) -> Finding:
    scene = now.scene
    affected = f"{counted(scene.callers, _noun(now))} had {_in_time(now, scene.refusals)}"
    related = {*related, key_of("unknown", scene.service, scene.policy)} - {key}
    return _finding(now, cause, key, summary, affected, sorted(related), names or {})


def _finding(
    now: Situation, cause: Cause, key: str, summary: str, affected: str, related: list[str], names: dict[str, str]
) -> Finding:
    names = {"service": now.scene.service, "policy": now.scene.policy, "key_kind": now.scene.key_kind, **names}
    affected = affected if now.enforced else f"Nobody, since the policy is log-only. {affected}"
    return Finding(cause, key, summary, affected, {name: value for name, value in names.items() if value}, related)


def _attackers(assessed: Iterable[Assessment]) -> list[str]:
    return [one.name for one in assessed if one.may_block]


def _refusals(now: Situation) -> str:
    return "refusals" if now.enforced else "log-only refusals"


def _noun(now: Situation) -> str:
    return "account" if now.scene.key_kind == "target" else "caller"


def _no_change(now: Situation) -> str:
    if now.is_reported:
        own = (one.ts for one in now.inquiry.changes if one.service in ("", now.scene.service))
        last = max((time for time in own if 0 < now.until - to_milliseconds(time) < HOUR_MS), default=None)
        return f"that did not begin with the change at {last:%H:%M} UTC" if last else "no change explains it"
    return "a change cannot be ruled out, since the service does not report its policies"


def _percent(part: int, whole: int) -> str:
    return f"{100 * part // max(whole, part, 1) or 'under 1'}%"


def _share(now: Situation, refusals: int) -> str:
    share = f"{_percent(refusals, now.scene.refusals)} of" if 100 * refusals >= now.scene.refusals else "Some"
    return f"{share} {_refusals(now)} on {_PLACE}"


def _in_time(now: Situation, refusals: int) -> str:
    minutes = counted(max(round((now.until - now.since) / MINUTE_MS), 1), "minute")
    return f"{counted(refusals, _refusals(now)[:-1])} in {minutes}"


def _others(now: Situation, caller: Leader, refusals: int) -> str:
    scene = now.scene
    if refusals >= scene.refusals:
        return f"No other {_noun(now)} is refused by that policy"
    others = scene.callers - sum(caller.name in (one.name, one.ip) for one in scene.leaders)
    return f"{counted(max(others, 1), f'other {_noun(now)}')} had {_in_time(now, scene.refusals - refusals)} there"


def _enough(now: Situation, caller: Leader) -> str:
    """A limit of twice what it sends, or empty if that cannot be said."""
    if not (now.inquiry.for_action and now.scene.key_kind != "global" and (rate := now.rate(now.until))):
        return ""
    amount, caller = caller.limit or rate[0], now.scene.leader(caller.name) or caller
    excess = caller.refusals / max((caller.last_ms - caller.first_ms) / (SECOND_MS * rate[1]), 1) if rate[1] else amount
    step = 10 ** max(len(str(wanted := round(2 * (amount + excess)))) - 2, 0)
    return str(rate).replace(str(rate[0]), str(math.ceil(wanted / step) * step), 1)
