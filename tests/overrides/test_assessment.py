"""One store of callers, each named for what it is, and the verdict on each."""

from random import Random

from tests.support.attack import at
from tests.support.events import attempt, rejection
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Demand
from throttlewatch.limiter import LimiterConfig
from throttlewatch.limiter.reporting.versions import policy_report
from throttlewatch.overrides.assessment import Subject, assess
from throttlewatch.times import HOUR_MS, to_milliseconds

DAY = 86_400
NOW_MS = to_milliseconds(at(3000))


def refused(count=330, every=0.5, start=0, **fields):
    """`{n}` in a value is the refusal's number, and `{few}` one of 30."""
    fields = {"client": "{ip}", "key": "{ip}", "key_kind": "ip", "policy": "api", "retry_after": 30.0} | fields

    def events(ip):
        for n in range(count):
            texts = {name: text for name, text in fields.items() if isinstance(text, str)}
            own = {name: text.format(n=n, few=n % 30, ip=ip) for name, text in texts.items()}
            yield rejection(ts=at(start + n * every), **{"ip": ip} | fields | own)

    return events


def tried(count, every=0.5, start=0, name="stranger-{n}", agent="tool", **fields):
    return lambda ip: (
        attempt(ts=at(start + n * every), ip=ip, target=name.format(n=n), user_agent=agent.format(n=n), **fields)
        for n in range(count)
    )


def logins(count, **fields):
    return tried(count, **{"name": "person-{n}", "refunded": True} | fields)


def limit(policy, amount, start, seq, enforced=True, service="shop"):
    return Demand(
        1, policy, seq, at(start), service, 60, policy, "fixed_window", amount, 60, 0, "ip", enforced, 1, [], [], []
    )


LOG = {"key_kind": "", "key": "", "retry_after": None}
CALLERS = {
    "attacker": {
        "stuffer who got into six": [tried(450), logins(6, start=300)],
        "the same, after the hour has turned": [tried(450, start=-300), logins(6, start=10)],
        "slow stuffer": [tried(400, 1800, -400 * 1800), tried(3, 600), logins(12, every=60_000, start=-720_000)],
        "stuffer with many browsers": [tried(20, agent="browser-{n}")],
        "stuffer whose outcomes nobody reports": [refused(20, target="account-{n}")],
        "scraper": [refused()],
        "forger of user agents": [refused(user_agent="browser-{n}")],
        "forger of client ids": [refused(client="made-up-{n}")],
        "guesser under a client id": [refused(client="partner", target="ann")],
        "flood in a log": [refused(600, **LOG)],
        "flood that the old limit would have refused too": [refused(600, 0.1, policy="lowered")],
        "scraper after an office was given room": [refused(service="raised")],
    },
    "shared": {
        "office": [refused(), logins(44), tried(30, name="person-{n}")],
        "carrier with a stuffer behind it": [logins(9, start=-9 * DAY), tried(450), logins(6, name="taken-{n}")],
        "carrier that was attacked weeks ago": [tried(450, start=-20 * DAY), logins(9, start=-DAY), tried(20)],
        "office that is signed in": [refused(user="person-{few}")],
        "office whose user ids are not its logins": [refused(user="id-{few}"), logins(30)],
        "office whose pages have pictures": [refused(200, 1, n / 10, user_agent="browser-{few}") for n in range(3)],
        "office in a log": [refused(150, 20, user_agent="browser-{few}", **LOG)],
    },
    "runaway": {
        "client that retries at once": [refused(client="sync-job", key="sync-job", key_kind="client")],
        "the same under a limit by address": [refused(client="sync-job-2")],
        "user whose tab is in a loop": [refused(client="ann", user="ann")],
        "script at an address where somebody logs in": [refused(), logins(1, start=-DAY)],
    },
    "customer": {
        "locked-out victim": [refused(key_kind="target", target="person-0"), logins(1, start=-DAY)],
        "locked-out staff": [refused(4, key_kind="target", target="person-{n}"), logins(4, start=-DAY)],
        "refused by a global limit": [refused(key_kind="global")],
        "refused by a lowered limit": [refused(policy="lowered")],
        "refused since log-only ended": [refused(policy="enforced")],
        "refused by a new policy": [refused(service="blog", policy="new")],
        "refused since a network's limit was lowered": [refused(service="cut")],
        "patient": [refused(110, 31, -500)],
        "a little over its plan": [refused(200, 12, client="acme", key_kind="client")],
        "forgetful": [tried(4, name="person-0"), logins(1, start=60)],
    },
    "unknown": {
        "nobody": [],
        "victim at a new address, or one of a thousand guessers": [refused(key_kind="target", target="ann")],
        "office in its first minute": [refused(start=2800), tried(20, start=2950, agent="browser-{n}")],
        "carrier in a rush, or a forger with a list": [refused(1100, 0.08, user_agent="browser-{few}")],
        "forger who draws from a short list": [
            refused(300, 1, n / 10, user_agent=f"browser-{n % 6}") for n in range(9)
        ],
        "office with no logins, far over its limit": [refused(user_agent="browser-{few}")],
        "office that a limit keeps from logging in": [refused(40, target="person-{n}", user_agent="browser-{n}")],
        "poller in a log": [refused(150, 1, **LOG)],
        "retrying against the application's own 429": [refused(600, policy="application", key_kind="")],
        "page with many pictures": [refused(150, 0.02)],
        "trying three names during a spray": [tried(3, 20)],
        "browser in a loop since a release": [refused(service="blog")],
        "the same, though refused now and then before": [refused(3, 60, -900, service="blog"), refused(service="blog")],
        "the same, late in the rollout": [refused(start=1500, service="blog")],
        "blocked already": [refused(policy="blocked", key_kind="", target="account-{n}")],
        "in log-only mode": [refused(enforced=False)],
    },
}
ADDRESSES = {name: f"192.0.2.{n}" for n, name in enumerate(name for some in CALLERS.values() for name in some)}
SPRAY = [f"198.18.0.{n}" for n in range(40)]


def test_attackers_are_told_from_their_look_alikes(store):
    stories = {name: story for some in CALLERS.values() for name, story in some.items()}
    events = [one for name, story in stories.items() for part in story for one in part(ADDRESSES[name])]
    events += [one for ip in SPRAY for one in tried(3, 100, name=ip + "-{n}")(ip)]
    events += [*refused(ip="2001:db8::{n}", client="2001:db8::/64")("2001:db8::/64")]
    events += [*refused()("203.0.113.1"), *refused(3)("203.0.113.2")]
    events += [limit("api", 60, 0, 0), limit("lowered", 100, -DAY, 0), limit("lowered", 10, 0, 1)]
    events += [limit("enforced", 10, -3600, 0, enforced=False), limit("enforced", 10, 0, 1)]
    for seq, names in enumerate([["api"], ["api", "new"]]):
        config = LimiterConfig(
            service="blog", release=f"v{seq}", policies={name: {"limit": "9/hour"} for name in names}
        )
        events.append(policy_report(config, "blog", seq, at(3600 * seq - 3660).timestamp()))
    for number, (service, rate) in enumerate({"raised": "600/minute", "cut": "6/minute"}.items(), 1):
        events.append(limit("api", 60, 0, number, service=service))
        for seq, networks in enumerate([{}, {"office": rate}]):
            policies = {"api": {"limit": "60/minute", "networks": networks}}
            config = LimiterConfig(service=service, networks={"office": "192.0.2.0/24"}, policies=policies)
            events.append(policy_report(config, service, seq, at(3600 * seq - 3660).timestamp()))
    EventWriter(store).write_events(events, "live")

    def verdicts(by, names, start_ms=NOW_MS - HOUR_MS, end_ms=NOW_MS, **options):
        found = assess(store, [Subject(by, name, start_ms, end_ms) for name in names], **options)
        return {subject.name: one for subject, one in found.items()}

    found = verdicts("ip", [*ADDRESSES.values(), *SPRAY, "2001:db8::7"])
    assert {name: found[ip].verdict for name, ip in ADDRESSES.items()} == {
        name: verdict for verdict, some in CALLERS.items() for name in some
    }
    assert {ip for ip in found if found[ip].may_block} == {
        *map(ADDRESSES.get, CALLERS["attacker"]),
        *SPRAY,
        "2001:db8::7",
    }
    assert (found["2001:db8::7"].name, found["2001:db8::7"].evidence.refusals) == ("2001:db8::/64", 330)
    reasons = {name: found[ip].reason for name, ip in ADDRESSES.items()}
    assert reasons["stuffer who got into six"] == "failed or was refused on 450 accounts, and logged in to 6"
    assert reasons["office"] == "is shared by 44 users who signed in there"
    assert reasons["office whose user ids are not its logins"].startswith("is shared by at least 30 users who")
    assert reasons["scraper"] == "sends 3 times its limit and ignores Retry-After, through 330 refusals"
    assert found[ADDRESSES["carrier with a stuffer behind it"]].is_guessing

    names = verdicts("client", ["sync-job", "partner", ADDRESSES["scraper"]])
    assert [(one.verdict, one.may_block) for one in names.values()] == [("runaway", False)] * 2 + [("attacker", True)]
    networks = verdicts("network", ["198.18.0.0/24", "192.0.2.0/24", "203.0.113.0/24"])
    assert [one.verdict for one in networks.values()] == ["attacker", "shared", "shared"]
    assert verdicts("ip", [ADDRESSES["scraper"]], origins=["import"])[ADDRESSES["scraper"]].verdict == "unknown"

    # A long range is read from the rollups. Callers in periods of their own are judged as each would be alone.
    month = verdicts("ip", map(ADDRESSES.get, CALLERS["runaway"]), NOW_MS - 720 * HOUR_MS)
    assert {one.verdict for one in month.values()} == {"runaway"}
    dice = Random(1)
    ends = [to_milliseconds(at(dice.uniform(0, 200))) for _ in range(2)]
    subjects = [[Subject("ip", ip, end - HOUR_MS, end) for ip in ADDRESSES.values()] for end in ends]
    together = assess(store, subjects[0] + subjects[1])
    assert {one: together[one].reason for one in subjects[0]} == {
        one: its.reason for one, its in assess(store, subjects[0]).items()
    }
    scraper = Subject("ip", ADDRESSES["scraper"], ends[0] - HOUR_MS, ends[0])
    assert together[scraper].evidence.refusals == -((to_milliseconds(at(0)) - ends[0]) // 500)
