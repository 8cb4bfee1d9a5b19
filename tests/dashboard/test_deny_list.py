import httpx
import pytest

from tests.support.attack import at
from tests.support.events import attempt, rejection
from tests.support.services import Process, free_port, require
from throttlewatch.events.overrides import FeedReport
from throttlewatch.overrides import feed

JUNK = "1;\nallow all; #"


def deny_list(site, **query):
    found = site.panel("deny-list", **{"by": "ip", "limit": 1000} | query)
    return {row["address"] for row in found["denied"]}, {row["address"]: row["reason"] for row in found["left_out"]}


def retrying(ip, count=101, every=1, **fields):
    """`{n}` in a value is the refusal's number."""
    fields = {"ip": ip, "client": ip, "key_kind": "ip", "retry_after": 30.0} | fields
    for n in range(count):
        own = {name: value.format(n=n) if isinstance(value, str) else value for name, value in fields.items()}
        yield rejection(ts=at(n * every - 2900), **own)


def test_only_attackers_are_proposed_each_with_all_of_its_refusals(site):
    site.write(
        [
            *retrying("192.0.2.1"),
            *retrying("192.0.2.3", user_agent="browser-{n}", forwarded_for="198.18.0.{n}", client="made-up-{n}"),
            *retrying("192.0.2.4", 1),
            *(attempt(ip="192.0.2.4", target=f"account-{n}", refunded=n < 6) for n in range(100)),
            *retrying("2001:db8::{n}", 330, client="2001:db8::/64", key="2001:db8::/64"),
            *retrying("203.0.113.1", client="eager", key_kind="client"),
            *retrying("203.0.113.2", key_kind="target", target="ann"),  # She is locked out by somebody else.
            *retrying("203.0.113.3", retry_after=None, key_kind=""),  # From a proxy's log.
            *retrying("2001:db8:1::7", 200, enforced=False),
            *retrying("203.0.113.5", enforced=False),
        ]
    )
    denied, left_out = deny_list(site)
    assert denied == {"192.0.2.1", "192.0.2.3", "192.0.2.4", "2001:db8::/64"}
    assert left_out.keys() == {f"203.0.113.{n}" for n in range(1, 4)}
    assert deny_list(site, by="client") == deny_list(site, range="30d") == (denied, left_out)
    assert deny_list(site, by="network", client="eager")[0] == set()
    rows = {row["address"]: row for row in site.panel("deny-list", by="ip", limit=1)["denied"]}
    assert (rows["2001:db8::/64"]["rejections"], rows["2001:db8::/64"]["clients"]) == (330, [])
    assert rows["192.0.2.4"]["reason"] == "failed or was refused on 94 accounts, and logged in to 6"
    assert {"2001:db8::/64", "2001:db8:1::7"} < {row["name"] for row in site.panel("offenders", by="ip")["rows"]}
    profile = site.panel("profile", ip="2001:db8::/64", range="7d")
    assert (profile["rejections"], profile["assessment"]["verdict"]) == (330, "attacker")


@pytest.mark.long
def test_addresses_that_guess_under_every_limit_are_proposed(site):
    def tries(ip, count, **fields):
        return (attempt(ip=ip.format(n=n), target=f"account-{n}", **fields) for n in range(count))

    site.write([*retrying("192.0.2.1"), *retrying("192.0.2.2", 2), *retrying("192.0.2.9", 3)])
    site.write([*tries("192.0.2.2", 12), *tries("2001:db8::{n}", 11), *tries("192.0.2.3", 10)])
    site.write([*tries("192.0.2.4", 30), *tries("192.0.2.4", 30, refunded=True)])  # An office.
    found = site.panel("deny-list", by="ip", limit=2)
    rows = [(row["address"], row["rejections"]) for row in found["denied"]]
    assert rows == [("192.0.2.1", 101), ("192.0.2.2", 2), ("2001:db8::/64", 0)]
    assert [row["address"] for row in found["left_out"]] == ["192.0.2.9"]
    assert deny_list(site, by="network", untick="2001:db8::/64")[0] == set()
    assert deny_list(site, service="other") == (set(), {})
    assert deny_list(site, q="account-", exact="2001:db8::1") == (set(), {})
    assert deny_list(site, network="2001:db8::/48", by="network")[0] == {"2001:db8::/48"}


def test_the_list_spares_and_names_the_innocent_whatever_the_range(site):
    guarded = ["10.1.2.3", "::1", "198.51.100.200", "173.245.48.1", JUNK]
    site.write(one for ip in [*guarded, "192.0.2.1", "192.0.2.2", "198.51.100.1"] for one in retrying(ip))
    weeks_ago = at(-20 * 86_400)
    site.write(rejection(ts=weeks_ago, ip="192.0.2.1", user=f"user-{n}", policy="other") for n in range(5))
    site.write(attempt(ts=weeks_ago, ip="192.0.2.2", target=f"user-{n}", refunded=True) for n in range(5))
    denied, left_out = deny_list(site, policy="login")
    assert denied == {"198.51.100.1"}
    assert left_out == {
        "10.1.2.3": "private or local",
        "::/64": "private or local",
        "198.51.100.200": "198.51.100.128/25 is in `never_block`",
        "173.245.48.1": "173.245.48.0/20 is an edge of Cloudflare, with many callers behind it",
        "192.0.2.1": "is shared by 5 users who signed in there",
        "192.0.2.2": "is shared by 5 users who signed in there",
        JUNK: "not an address",
    }
    assert deny_list(site, by="network")[0] == set()
    ticks = {"tick": ",".join([*left_out, "203.0.113.9"]), "untick": "198.51.100.1"}
    assert deny_list(site, **ticks)[0] == {"192.0.2.1", "192.0.2.2"}
    refused = site.viewer.post("/api/deny-list.conf", json={"ticked": ["192.0.2.1", JUNK]})
    assert (refused.status_code, "not an address" in refused.text) == (400, True)


def test_nginx_denies_through_a_proxy_with_the_lines_that_the_file_gives(site, tmp_path):
    api = site.app.state.override_api
    feed.note_report(api.state, FeedReport("s", "shop", "web-1", 7, "", ["127.0.0.1", "unix"]), api.now())
    site.write([*retrying("203.0.113.7", client=JUNK, target="ann"), *retrying(JUNK)])
    text = site.viewer.get("/api/deny-list.conf?by=ip").text
    assert [line.split(";")[0] for line in text.splitlines() if not line.startswith("#")] == ["deny 203.0.113.7"]
    (tmp_path / "deny.conf").write_text(text.replace("#   ", ""))
    port = free_port()
    server = f"server {{ listen 127.0.0.1:{port}; include deny.conf; location / {{ empty_gif; }} }}"
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {server} }}"
    (tmp_path / "nginx.conf").write_text(config)
    command = [require("nginx"), "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"]
    with Process(command, tmp_path / "log", port=port), httpx.Client(trust_env=False) as client:
        for caller, status in [("203.0.113.7", 403), ("203.0.113.8", 200)]:
            assert client.get(f"http://127.0.0.1:{port}/", headers={"X-Forwarded-For": caller}).status_code == status
