import subprocess

from tests.support.attack import at, attack
from tests.support.events import rejection
from tests.support.services import require


def deny_list(site, **query):
    found = site.panel("deny-list", **query)
    return {row["address"] for row in found["denied"]}, {row["address"]: row["reason"] for row in found["left_out"]}


def test_a_global_limit_makes_no_offender(site):
    site.write([rejection(client="unlucky", ip="192.0.2.1", key_kind="global"), rejection(client="greedy")])
    assert [row["name"] for row in site.panel("offenders")["rows"]] == ["greedy"]
    assert site.panel("offenders", by="ip")["rows"] == site.panel("offenders", by="network")["rows"] == []
    assert site.panel("summary")["current"]["clients"] == 2


def test_an_offenders_page_leads_to_other_spellings_of_the_name(site):
    names = ["ann@example.org", "Ann@Example.org", "Ann@Example.org", "\uff21NN@example.org", "joann@example.org"]
    site.write(rejection(client=name, client_kind="user") for name in names)
    for length in ("1h", "30d"):
        profile = site.panel("profile", client=names[0], range=length)
        assert profile["rejections"] == 1
        assert profile["other_spellings"] == [{"name": names[1], "events": 2}, {"name": names[3], "events": 1}]
    assert "/offender?client=Ann%40Example.org" in site.html("profile", client=names[0])
    assert "Also stored as" not in site.html("profile", client=names[4])


def test_hammering_is_told_from_waiting(site):
    site.write(attack())
    site.write(
        rejection(ts=at(10 * n + k / 100), client="parallel", retry_after=8.5) for n in range(9) for k in range(8)
    )
    site.write(rejection(ts=at(n / 3), client="brisk", retry_after=0.1) for n in range(30))
    verdicts = {
        "guesser": "hammers",
        "brisk": "hammers",
        "patient": "honours",
        "parallel": "honours",
        "crawler": "unknown",
    }
    assert {client: site.panel("profile", client=client)["verdict"] for client in verdicts} == verdicts
    profile = site.panel("profile", ip="203.0.113.7")
    assert (profile["rejections"], profile["waits"], profile["early"]) == (300, 300, 299)
    accounts = site.panel("facet", client="guesser", by="target", limit=1)
    assert (accounts["count"], accounts["rows"]) == (3, [{"name": "account-0", "rejections": 100, "log_only": 0}])


def test_the_deny_list_spares_and_names_the_innocent(site, tmp_path):
    junk = "1;\nallow all; #"
    plain = ["203.0.113.7", "2001:db8::7", "10.1.2.3", "::1", "198.51.100.200", "198.51.100.1", "173.245.48.1", junk]
    site.write(rejection(client=ip, ip=ip) for ip in plain)
    site.write([rejection(client=junk, ip="203.0.113.7")])
    for n in range(5):
        site.write(
            [
                rejection(ip="192.0.2.1", user=f"user-{n}", policy="other" if n else "login"),
                rejection(ip="192.0.2.2", forwarded_for=f"203.0.113.{n}"),
                rejection(ip="192.0.2.3", user_agent=f"browser-{n}"),
                rejection(ip="192.0.2.4", client=f"made-up-{n}", forwarded_for=f"{n}, 192.0.2.4"),
                rejection(ip="192.0.2.5", enforced=False),
            ]
        )
    denied, left_out = deny_list(site, by="ip", policy="login")
    assert denied == {"203.0.113.7", "2001:db8::7", "198.51.100.1", "192.0.2.4"}
    assert left_out == {
        "10.1.2.3": "private or local",
        "::1": "private or local",
        "198.51.100.200": "in never_block (198.51.100.128/25)",
        "173.245.48.1": "Cloudflare's edge",
        "192.0.2.1": "looks shared (5 signed-in users)",
        "192.0.2.2": "looks shared (5 forwarded addresses)",
        "192.0.2.3": "looks shared (5 user agents)",
        junk: "not an address",
    }
    assert deny_list(site, by="client") == (denied, left_out)
    assert deny_list(site, by="network")[0] == {"203.0.113.0/24", "2001:db8::/48"}

    clients = {row["address"]: row["clients"] for row in site.panel("deny-list", by="ip")["denied"]}
    assert (clients["203.0.113.7"], clients["2001:db8::7"], len(clients["192.0.2.4"])) == ([junk], [], 3)

    text = site.viewer.get("/api/deny-list.conf?by=ip").text
    assert {line.split(";")[0] for line in text.splitlines() if not line.startswith("#")} == {
        f"deny {ip}" for ip in denied
    }
    (tmp_path / "deny.conf").write_text(text)
    (tmp_path / "nginx.conf").write_text("pid pid; events {} http { access_log off; include deny.conf; }")
    check = [require("nginx"), "-t", "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"]
    assert "syntax is ok" in subprocess.run(check, capture_output=True, text=True).stderr


def test_csv_holds_the_offenders_in_view_and_no_formula(site):
    site.write([rejection(client="=cmd"), rejection(client="=cmd"), rejection(client="other")])
    lines = site.viewer.get("/api/offenders.csv?limit=1").text.splitlines()
    assert lines == ['"client","rejections","log_only"', '"\'=cmd",2,0']
