"""Whether an address's attempts show a login to be a guess. No I/O; times are milliseconds since the epoch."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, takewhile
from operator import eq
from typing import NamedTuple

from throttlewatch.alerts.ranges import merge_ranges
from throttlewatch.analytics.queries.alerting.logins import FAILURES_PER_LOGIN, GRACE_MS, KNOWN_FOR_MS, GoodHour
from throttlewatch.analytics.queries.alerting.window_count import Interval
from throttlewatch.times import MINUTE_MS

_SHARED_FROM_LOGINS = 3
_MOST_TYPOS = 3
SESSION_GAP_MS = 3 * MINUTE_MS

ByAgent = Mapping[str, Sequence[Interval]]


class SuccessfulLogin(NamedTuple):
    time: int
    account: str
    user_agent: str


class _Accounts:
    """The number of different accounts at any moment."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        by_account = defaultdict(list)
        for since, until, account in intervals:
            by_account[account].append((since, until))
        ranges = [one for own in by_account.values() for one in merge_ranges(own)]
        self._starts, self._ends = sorted(one[0] for one in ranges), sorted(one[1] for one in ranges)

    def at(self, moment: int) -> int:
        return bisect_right(self._starts, moment) - bisect_right(self._ends, moment)


class _Guesser:
    """The failures and logins of an address, or of one of its user agents. Each interval's item is an account."""

    def __init__(self, failures: Iterable[Interval], logins: Iterable[Interval], window: int) -> None:
        self._window, self._failures = window, sorted(failures)
        self.failed, self.logged_in = _Accounts(self._failures), _Accounts(logins)

    def is_guessing(self, moment: int, above: int) -> bool:
        """Whether the accounts that fail far outnumber those that log in, leaving out the login in question."""
        return self.failed.at(moment) > max(above, FAILURES_PER_LOGIN * (self.logged_in.at(moment) - 1))

    def is_typo(self, login: SuccessfulLogin, moment: int, above: int) -> bool:
        """Whether the failures are those of someone who mistyped their name, or first tried another of their own."""
        if self.failed.at(moment) > above + _MOST_TYPOS:
            return False
        first, last = (bisect_left(self._failures, (at,)) for at in (moment - self._window, moment + 1))
        recent = self._failures[first:last]
        others = {one.item for one in recent if one.until > moment and not _is_typo_of(one.item, login.account)}
        if len(others) <= above:
            return True
        in_one_session = all(0 <= login.time - (one.since - GRACE_MS) <= SESSION_GAP_MS for one in recent)
        return in_one_session and len({one.item for one in recent}) == 1


class AddressAttempts:
    """One address's attempts around some logins, as a whole and by user agent."""

    def __init__(self, failures: ByAgent, logins: ByAgent, window: int) -> None:
        self._failures, self._logins, self._window = failures, logins, window
        self.everyone = _Guesser(chain(*failures.values()), chain(*logins.values()), window)
        self._agents: dict[str, _Guesser] = {}

    def suspicious(self, login: SuccessfulLogin, moments: Iterable[int], above: int) -> list[int]:
        """The `moments` at which the address as a whole looks like an attacker's."""
        own = self.everyone
        return [at for at in moments if own.is_guessing(at, above) and not own.is_typo(login, at, above)]

    def proven_at(self, login: SuccessfulLogin, suspicious: Sequence[int], history: Iterable[GoodHour]) -> int | None:
        """The first of the `suspicious` moments at which the login cannot be put down to a neighbour.

        At an address that people use, its user agent must be behind most failures, and log in more than it used to.
        """
        earlier = [one for one in history if login.time - KNOWN_FOR_MS < one.end <= login.time - self._window]
        if sum(sum(one.logins.values()) for one in earlier) < _SHARED_FROM_LOGINS:
            return suspicious[0]
        name = login.user_agent
        if name not in self._agents:
            self._agents[name] = _Guesser(self._failures.get(name, ()), self._logins.get(name, ()), self._window)
        agent = self._agents[name]
        usual = sum(one.logins.get(name, 0) for one in earlier) * self._window / KNOWN_FOR_MS
        for at in suspicious:
            is_main_cause = 2 * agent.failed.at(at) > self.everyone.failed.at(at)
            if is_main_cause and agent.is_guessing(at, FAILURES_PER_LOGIN) and agent.logged_in.at(at) > 4 * usual:
                return at
        return None


def _is_typo_of(name: str, account: str) -> bool:
    """Whether `name` is the account's but for its mail domain, letter case, or one slip of the fingers."""
    name, account = (one.casefold().partition("@")[0] for one in (name, account))
    for _ in ("front", "back"):
        same = sum(1 for _ in takewhile(bool, map(eq, name, account)))
        name, account = name[same:][::-1], account[same:][::-1]
    return max(len(name), len(account)) <= 1 or (len(name) == 2 and name == account[::-1])
