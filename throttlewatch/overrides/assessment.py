"""The one judgement of a caller, for deny lists, rules that block, its page and incidents.

Blocking the innocent is worse than missing an attacker, so what fits both is `unknown`. Callers choose their user
agents and client ids. Those can keep a caller from being called an attacker, but clear it only if it does little harm.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import FAILURES_PER_LOGIN
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.queries.callers import SEVERAL_ACCOUNTS
from throttlewatch.analytics.queries.changes import DEPLOYS, ROLLOUT_MS, Change
from throttlewatch.analytics.queries.evidence import MANY_ACCOUNTS, Evidence, PolicyRefusals, Subject, gather
from throttlewatch.analytics.queries.pages.scope import unit_of
from throttlewatch.caller_limits import only_gives_room
from throttlewatch.events import APPLICATION
from throttlewatch.overrides.requests import read_network
from throttlewatch.text import counted
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, to_milliseconds

__all__ = ["SEVERAL", "TITLES", "Assessment", "Subject", "Verdict", "assess", "judge"]

Verdict = Literal["attacker", "runaway", "shared", "customer", "unknown"]
TITLES: dict[Verdict, str] = {
    "attacker": "Attacker",
    "runaway": "Runaway client",
    "shared": "Shared address",
    "customer": "Ordinary customer",
    "unknown": "Too little evidence",
}

SEVERAL = 5
"""So many people share an address, and so many user agents or waits are not chance."""
_MANY_REFUSALS = 100
_GUESSES_PER_LOGIN = 10
"""No stolen list of passwords does better."""
_SESSION_MS = 3 * MINUTE_MS
"""Within this, one person may try several names."""
_ARRIVAL_MS = 90_000
"""For so long, staff who arrive together may all have mistyped, and be kept from trying again by a limit."""
_AFTER_RELEASE = ", but began just after a release"
_NAME_KEYS = {"user", "auto", "api_key", "client"}


class Pace(NamedTuple):
    """Of the refusals that a caller brought on itself: not those by a global limit, a lock or a lowered limit."""

    refusals: int = 0
    peak: int = 0
    """In two adjacent clock hours."""
    per_minute: float = 0
    """For each key, in the minutes in which it was refused."""
    times_limit: float | None = None
    """What it sent then, as a multiple of the limit."""
    waits: int = 0
    early: int = 0
    main: PolicyRefusals | None = None

    @property
    def ignores_retry_after(self) -> bool | None:
        """None if it was given too few waits, or kept some and cut others short."""
        if self.waits < SEVERAL:
            return True if self.waits and self.peak > 3 * _MANY_REFUSALS else None
        return True if 2 * self.early >= self.waits else False if 5 * self.early <= self.waits else None


class _Finding(NamedTuple):
    verdict: Verdict
    reason: str
    is_cleared: bool = False


@dataclass(frozen=True)
class Assessment:
    field: Literal["ip", "client"]
    name: str
    verdict: Verdict
    reason: str
    """It follows the caller's name, and has no text of the caller's."""
    is_cleared: bool
    """The evidence speaks for it, so not even a rule may block it."""
    is_guessing: bool
    """Also at a shared address, through which an attack comes."""
    pace: Pace
    evidence: Evidence

    @property
    def title(self) -> str:
        return TITLES[self.verdict]

    @property
    def floods_anonymously(self) -> bool:
        """As an attacker does, or as a browser may after a faulty release."""
        return self.verdict == "attacker" or self.reason.endswith(_AFTER_RELEASE)

    @property
    def may_block(self) -> bool:
        """Whether to offer it for blocking. Never a name, which an attacker may have taken from a customer."""
        return self.verdict == "attacker" and self.field == "ip"


def assess(
    store: EventStore, subjects: Iterable[Subject], origins: Sequence[str] = EVERY_ORIGIN, hindsight_ms: int = 0
) -> dict[Subject, Assessment]:
    """From all that each did in its period. Who logged in there counts from 30 days before, up to `hindsight_ms`."""
    normalized = {one: _normalized(one) for one in subjects}
    judged: dict[Subject, Assessment] = {}
    for by in {one.by for one in normalized.values()}:
        found = gather(store, by, {one for one in normalized.values() if one.by == by}, origins, hindsight_ms)
        judged |= {one: judge(one, evidence, max(one.end_ms, hindsight_ms)) for one, evidence in found.items()}
    return {one: judged[same] for one, same in normalized.items()}


def _normalized(subject: Subject) -> Subject:
    """An anonymous caller's `client` is its address."""
    if not (network := read_network(subject.name)):
        return subject
    if network.prefixlen < {4: 32, 6: 64}[network.version]:
        is_whole = network.prefixlen == {4: 24, 6: 48}[network.version]
        return subject._replace(by="network", name=str(network)) if is_whole else subject._replace(by="client")
    return subject._replace(by="ip", name=unit_of(str(network.network_address)))


def judge(subject: Subject, evidence: Evidence, now_ms: int) -> Assessment:
    pace, guessing = _pace(subject, evidence), _guessing(evidence, now_ms)
    finding = _by_logins(subject, evidence, guessing) or _by_refusals(subject, evidence, pace)
    has_others = evidence.bystanders or _residents(evidence) or 0 < evidence.names < SEVERAL
    if subject.by == "network" and finding.verdict == "attacker" and has_others:
        finding = _Finding("shared", f"has other callers too, besides one that {finding.reason}", True)
    field: Literal["ip", "client"] = "client" if subject.by == "client" else "ip"
    return Assessment(field, subject.name, *finding, bool(guessing), pace, evidence)


def _residents(evidence: Evidence) -> int:
    """The most people who arrived in any run of hours, less those whom the guesses around then could have let in."""
    balance = Counter[int]()
    for hour, accounts in evidence.failed_by_hour.items():
        balance.subtract(dict.fromkeys((hour - 1, hour, hour + 1), accounts))
    balance.update({hour: 3 * _GUESSES_PER_LOGIN * people for hour, people in evidence.people_by_hour.items()})
    best = run = 0
    for hour in sorted(balance):
        best = max(best, run := max(run + balance[hour], 0))
    return round(best / (3 * _GUESSES_PER_LOGIN))


def _guessing(evidence: Evidence, now_ms: int) -> str:
    """How it guesses at logins, if it does."""
    accounts, failed, times = evidence.accounts, evidence.failed_accounts, evidence.tried_at_ms
    is_crowd = evidence.user_agents >= SEVERAL
    got_in = f", and logged in to {evidence.logins:,}" if evidence.logins else ""
    if accounts > MANY_ACCOUNTS:
        is_settled = not is_crowd or failed > 10 * MANY_ACCOUNTS or times[-1] <= now_ms - _ARRIVAL_MS
        # Where no outcome is reported, an office that a limit refuses differs only in its browsers.
        is_blind = not (failed or evidence.people or is_crowd) and accounts - evidence.locked_accounts > MANY_ACCOUNTS
        if is_settled and (is_blind or failed >= max(SEVERAL_ACCOUNTS, FAILURES_PER_LOGIN * evidence.logins + 1)):
            return f"failed or was refused on {accounts:,} accounts{got_in}"
    elif failed >= SEVERAL_ACCOUNTS and times[-1] - times[0] > _SESSION_MS:
        if evidence.spray_addresses and failed >= FAILURES_PER_LOGIN * evidence.people:
            return f"failed on {failed} accounts{got_in}, as one of {evidence.spray_addresses:,} addresses in a spray"
        if (in_all := sum(evidence.failed_by_hour.values())) > _GUESSES_PER_LOGIN * max(evidence.people, 1):
            return f"failed on {in_all:,} accounts in 30 days{got_in}"
    return ""


def _by_logins(subject: Subject, evidence: Evidence, guessing: str) -> _Finding | None:
    if _residents(evidence) >= SEVERAL and (subject.by != "client" or guessing):
        also = f"; someone there {guessing}" if guessing else ""
        users = f"{'at least ' * (evidence.least_people < evidence.people)}{evidence.least_people:,} users"
        return _Finding("shared", f"is shared by {users} who signed in there{also}", True)
    if guessing:
        return _Finding("attacker", guessing)
    if evidence.accounts >= SEVERAL:
        return _Finding("unknown", f"failed or was refused on {evidence.accounts:,} accounts, as an office might")
    return None


def _by_refusals(subject: Subject, evidence: Evidence, pace: Pace) -> _Finding:
    if not pace.main:
        if evidence.policies and not evidence.accounts:
            return _Finding("customer", "was refused only by a global limit, a lock, or a new or lowered limit", True)
        if evidence.locked_accounts and not evidence.failed_accounts:
            return _Finding("unknown", "was refused by an account's lock, as its owner would be", True)
        if evidence.people and not evidence.accounts:
            return _Finding("customer", "logged in, and was not refused")
        failed = f"failed or was refused on {counted(evidence.accounts, 'account')}"
        return _Finding("unknown", failed if evidence.accounts else "was not refused, and failed on no account")
    refused = f"was refused {counted(evidence.refusals, 'time')}"
    if pace.ignores_retry_after is False and not evidence.accounts:
        return _Finding("customer", f"{refused}, and respects Retry-After", True)

    # People and real clients make several requests each. A new name with nearly every request is a disguise.
    guises = max(evidence.user_agents, evidence.names if subject.by != "client" else 0)
    is_disguised = guises > _MANY_REFUSALS / 2 and guises >= 0.8 * evidence.refusals
    is_named = 2 * evidence.named_refusals >= pace.main.count and evidence.names < SEVERAL
    is_known = bool(evidence.signed_in_refusals or _residents(evidence))
    is_crowd = guises >= SEVERAL and not (is_named or is_disguised)
    crowd = f"{guises:,} {'user agents' if guises == evidence.user_agents else 'clients'}"
    flooding = _flooding(pace)
    if is_crowd and (pace.per_minute < 30 if pace.times_limit is None else pace.times_limit < 2):
        return _Finding("shared", f"{refused} at a gentle pace, with {crowd}", True)
    if is_crowd and _has_real_browsers(pace.main, guises):
        return _Finding("shared", f"{refused}, with {crowd} that each behave as a browser does")
    if not flooding:
        if (is_known or (is_named and (pace.times_limit or 0) < 2)) and pace.main.key_kind and not evidence.accounts:
            return _Finding("customer", f"{refused}, and sends no flood")
        return _Finding("unknown", refused + ("" if pace.waits else ", with no Retry-After on record"))
    is_vouched = is_known or (is_named and bool(_NAME_KEYS & {*pace.main.key_kind.split("+")}))
    if is_vouched or (is_named and (subject.by == "client" or not evidence.accounts)):
        return _Finding("runaway", flooding, is_vouched and subject.by != "client")
    if is_crowd:
        return _Finding("unknown", f"{flooding}, but has {crowd}, as an office would")
    changes = _changes(evidence, pace.main, pace.main.first_ms - ROLLOUT_MS, pace.main.steady_ms + 1)
    if any(one.kind in DEPLOYS for one in changes):
        return _Finding("unknown", f"{flooding}{_AFTER_RELEASE}")
    if pace.main.policy == APPLICATION:
        return _Finding("unknown", f"{flooding}, but by the application, whose limit may be one for all callers")
    if pace.per_minute < 10:
        return _Finding("unknown", f"{flooding}, but at a gentle pace")
    return _Finding("attacker", f"{flooding}, under {crowd}" if is_disguised else flooding)


def _has_real_browsers(refused: PolicyRefusals, guises: int) -> bool:
    """A browser sends several requests at once. Agents that are drawn from a list meet in a second only by chance."""
    chance = refused.count / refused.seconds / guises
    return refused.repeats > max(chance, 0.1) * refused.count


def _flooding(pace: Pace) -> str:
    """How it floods, if it does. Where the key or the waits are not known, only a far greater flood shows it."""
    if not pace.main or pace.peak <= _MANY_REFUSALS or (pace.times_limit or inf) < 2:
        return ""
    if pace.main.key_kind and pace.waits:
        sends = f"sends {pace.times_limit:,.0f} times its limit and " if pace.times_limit else ""
        return f"{sends}ignores Retry-After, through {pace.refusals:,} refusals" if pace.ignores_retry_after else ""
    is_heavy = pace.peak > 5 * _MANY_REFUSALS and pace.per_minute >= 60
    return f"was refused {pace.refusals:,} times, at {pace.per_minute:,.0f} a minute" if is_heavy else ""


def _pace(subject: Subject, evidence: Evidence) -> Pace:
    own = []
    for each in evidence.policies:
        times_limit, is_lowered = _against_limit(subject, evidence, each)
        if not is_lowered and (not each.key_kind or {"ip", *_NAME_KEYS} & {*each.key_kind.split("+")}):
            own.append((each, times_limit))
    if not own:
        return Pace()
    hours = sum((Counter(each.by_hour) for each, _ in own), Counter[int]())
    peak = max(count + hours[hour + 1] for hour, count in hours.items())
    main, times_limit = own[0]
    waits, early = sum(each.waits for each, _ in own), sum(each.early for each, _ in own)
    return Pace(hours.total(), peak, main.count / main.minutes, times_limit, waits, early, main)


def _against_limit(subject: Subject, evidence: Evidence, refused: PolicyRefusals) -> tuple[float | None, bool]:
    """How many times the limit it sent, and whether the policy would lately have let that through."""
    end_ms = min(subject.end_ms, (max(refused.by_hour) + 1) * HOUR_MS)
    stated = [
        one
        for one in evidence.limits.get((refused.service, refused.policy), ())
        if one.first_ms < end_ms and one.last_ms > end_ms - 7 * DAY_MS and one.period and one.limit
    ]
    enforced = [one for one in stated if one.enforced]
    now = max(enforced, key=lambda one: (min(one.last_ms, end_ms), one.first_ms), default=None)
    # A policy that is new, or that counts in another way, has no earlier limit to compare with.
    is_new = any(not one.enforced and one.last_ms > end_ms - DAY_MS for one in stated) or any(
        one.policy == refused.policy and not (one.setting == "limit" and one.before)
        for one in _changes(evidence, refused, end_ms - DAY_MS, end_ms)
        if not (now and only_gives_room(one, (now.limit, now.period)))
    )
    if not now:
        return None, is_new
    allowed, earlier = now.limit / now.period, max(one.limit / one.period for one in enforced)
    sent = allowed + refused.count / min(60 * refused.minutes, max(now.period, 1) * refused.seconds)
    return sent / allowed, is_new or (earlier > allowed and sent < 2 * earlier)


def _changes(evidence: Evidence, refused: PolicyRefusals, start_ms: int, end_ms: int) -> list[Change]:
    changes = evidence.changes.get(refused.service, ())
    return [one for one in changes if start_ms <= to_milliseconds(one.ts) < end_ms]
