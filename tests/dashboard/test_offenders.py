from tests.support.attack import at, attack
from tests.support.events import rejection


def test_a_global_limit_makes_no_offender(site):
    site.write([rejection(client="unlucky", ip="192.0.2.1", key_kind="global"), rejection(client="greedy")])
    assert [row["name"] for row in site.panel("offenders")["rows"]] == ["greedy"]
    assert site.panel("offenders", by="ip")["rows"] == site.panel("offenders", by="network")["rows"] == []
    assert site.panel("summary")["current"]["clients"] == 2


def test_an_offenders_page_leads_to_other_forms_of_the_name(site):
    names = ["ann@example.org", "Ann@Example.org", "Ann@Example.org", "\uff21NN@example.org", "joann@example.org"]
    site.write(rejection(client=name, client_kind="user") for name in names)
    for length in ("1h", "30d"):
        profile = site.panel("profile", client=names[0], range=length)
        assert profile["rejections"] == 1
        assert profile["other_forms"] == [{"name": names[1], "events": 2}, {"name": names[3], "events": 1}]
    assert "/caller?name=Ann%40Example.org" in site.html("profile", client=names[0])
    assert "Also stored as" not in site.html("profile", client=names[4])


def test_a_caller_ignores_or_respects_retry_after(site):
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


def test_csv_holds_the_offenders_in_view_and_no_formula(site):
    site.write([rejection(client="=cmd"), rejection(client="=cmd"), rejection(client="other")])
    lines = site.viewer.get("/api/offenders.csv?limit=1").text.splitlines()
    assert lines == ['"client","rejections","log_only"', '"\'=cmd",2,0']
