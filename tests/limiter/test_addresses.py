"""Each real caller has one budget, however its address is written, translated or forwarded."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.limiter import admitted
from throttlewatch.limiter import ConfigError, Request
from throttlewatch.limiter.policies.addresses import Addresses, Networks
from throttlewatch.limiter.policies.keys import capture_value
from throttlewatch.limiter.policies.proxies import Proxies

ONE = {"p": {"limit": "1/minute", "key": "ip"}}
CALLER = "192.0.2.33"


@pytest.mark.parametrize(
    "spelling",
    [
        *(f"{CALLER}{port}" for port in (":5001", ":", ":_hidden", ".5001", "#5001", ":5001 ")),
        *(f"[{CALLER}]", f"[{CALLER}]:80", f'"{CALLER}:80"', f"/{CALLER}:5001", "192.000.002.033", f"\t{CALLER}"),
        *(f"::ffff:{CALLER}", f"::FFFF:{CALLER}:5001", f"[::ffff:{CALLER}]:5001", "::ffff:c000:221"),
        *(f"::{CALLER}", f"::ffff:0:{CALLER}", f"64:ff9b::{CALLER}", "[64:ff9b::c000:221]:1", "64:ff9b:1:7::c000:221"),
    ],
)
def test_spellings_of_an_ipv4_address(spelling):
    assert Addresses(64)[spelling] == Addresses(64)[CALLER]


@pytest.mark.parametrize(
    "spelling",
    [
        *("2001:DB8::7", "2001:0db8:0:0:0:0:0:0007", "[2001:db8::7]", '"[2001:db8::7]:443"', "[2001:db8::7%eth0]:443"),
        *("2001:db8::7%3", "2001:db8:0:0:0:0:0:7:443", "2001:db8::7:54321", "2001:db8::7.443", "2001:db8::7#443"),
        "/[2001:db8:0:0:0:0:0:7]:443",
    ],
)
def test_spellings_of_an_ipv6_address(spelling):
    address = Addresses(64)[spelling]
    assert (address.text, address.key) == ("2001:db8::7", "2001:db8::/64")


@pytest.mark.parametrize("text", ["unknown", "_hidden", "example.org:80", "1.2.3", "1.2.3.256", "2001:db8::/64"])
def test_other_text_stands_for_itself(text):
    assert (Addresses(64)[text].key, Addresses(64)[text].number) == (text, -1)


@pytest.mark.parametrize(
    ("prefix", "translated"),
    [  # The examples of RFC 6052.
        ("2001:db8::/32", "2001:db8:c000:221::"),
        ("2001:db8:100::/40", "2001:db8:1c0:2:21::"),
        ("2001:db8:122::/48", "2001:db8:122:c000:2:2100::"),
        ("2001:db8:122:300::/56", "2001:db8:122:3c0:0:221::"),
        ("2001:db8:122:344::/64", "2001:db8:122:344:c0:2:2100:0"),
        ("2001:db8:122:344::/96", "2001:db8:122:344::192.0.2.33"),
    ],
)
def test_a_translator_of_one_s_own(build, prefix, translated):
    limiter = build(ONE, nat64_prefixes=prefix)
    assert [limiter.check(Request(ip=ip)).allowed for ip in (translated, CALLER, "2001:db9::1")] == [True, False, True]


def test_a_prefix_that_no_translator_has_is_refused(build):
    with pytest.raises(ConfigError, match="32, 40, 48, 56, 64 or 96 bits"):
        build(ONE, nat64_prefixes="2001:db8::/80")


def test_callers_behind_a_local_translator_with_a_short_prefix_stay_apart():
    assert Addresses(64)["64:ff9b:1:0:c0:2:2100:0"].key != Addresses(64)["64:ff9b:1:0:c0:2:2200:0"].key


@given(st.ip_addresses(v=4), st.integers(0, 2**64 - 1), st.integers(0, 2**16 - 1))
def test_a_tunnel_has_the_budget_of_its_ipv4_address_but_not_its_trust(ipv4, noise, subnet):
    six_to_four = ipaddress.IPv6Address(0x2002 << 112 | int(ipv4) << 80 | subnet << 64 | noise)
    teredo = ipaddress.IPv6Address(0x20010000 << 96 | noise << 32 | int(ipv4) ^ 0xFFFFFFFF)
    assert six_to_four.sixtofour == teredo.teredo[1] == ipv4
    for tunnel in (six_to_four, teredo):
        address = Addresses(64)[str(tunnel)]
        assert (address.key, ipaddress.ip_address(address.text)) == (str(ipv4), tunnel)
        assert address not in Networks([str(ipv4)])


def test_a_network_that_is_listed_in_translated_form_holds_its_callers():
    assert Addresses(64)["64:ff9b::c000:221"] in Networks(["64:ff9b::192.0.2.0/120"])
    assert Addresses(64)[CALLER] not in Networks(["64:ff9b::/96"])


@pytest.mark.parametrize(
    ("trusted", "peer", "believed"),
    [
        *(("private", peer, True) for peer in ("10.1.2.3", "172.31.0.1", "127.0.0.1", "100.64.0.1", "::1", "fd00::1")),
        ("private", "172.32.0.1", False),
        ("private", "162.158.0.1", False),
        ("Private, Cloudflare", "162.158.0.1", True),
        ("cloudflare", "2606:4700::1", True),
        ("cloudflare", "151.101.0.1", False),
        ("fastly", "151.101.0.1", True),
    ],
)
def test_named_ranges(build, trusted, peer, believed):
    limiter = build(ONE, trusted_proxies=trusted)
    callers = iter(["192.0.2.1", "192.0.2.2"])
    assert admitted(lambda: limiter.check(Request(ip=peer, forwarded_for=next(callers))), 2) == 1 + believed


def forwarded_client(value):
    addresses = Addresses(64)
    return Proxies(["10.0.0.0/8"], addresses, "forwarded").client(addresses["10.0.0.1"], value).text


@pytest.mark.parametrize(
    ("value", "client"),
    [
        (f"for={CALLER}", CALLER),
        (f'proto=https; For="{CALLER}:4711";by=10.0.0.1', CALLER),
        ('for="[2001:db8::7]:_port"', "2001:db8::7"),
        (f"for=198.51.100.1, for={CALLER},, for=10.0.0.2;", CALLER),
        (f"for={CALLER}, for=unknown, for=10.0.0.2", "10.0.0.2"),
        (f"for={CALLER}, proto=https", "10.0.0.1"),
        (f'for={CALLER};host="a,for=198.51.100.1;b=\\",for=198.51.100.2\\\\"', CALLER),
        (f"198.51.100.1, {CALLER}", CALLER),
    ],
)
def test_forwarded(value, client):
    assert forwarded_client(value) == client


scraps = st.lists(st.sampled_from([*'",;\\= ', "for=", "198.51.100.1", "10.0.0.3"]), max_size=12).map("".join)


@given(scraps, scraps)
def test_nothing_that_a_caller_sends_changes_what_the_proxy_appended(sent, host):
    quoted = host.replace("\\", "\\\\").replace('"', '\\"')
    assert forwarded_client(f'{sent}, for={CALLER};host="{quoted}"') == CALLER


@pytest.mark.parametrize(
    ("key", "spelt"),
    [("IP", ["ip"]), ("API-Key, Ip", ["api_key", "ip"]), ("client+ip", ["client", "ip"]), ("orderid", ["orderId"])],
)
def test_spellings_of_a_kind_of_key(build, key, spelt):
    limiter = build({"p": {"limit": "1/minute", "key": key, "match": {"path": "/orders/{orderId}"}}})
    assert limiter.config.policies["p"].key == spelt


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "007", "+7", " 7", "7.0", "7.", "0_7", "\N{ARABIC-INDIC DIGIT SEVEN}", "0" * 31 + "7", "0" * 4000 + "7"],
        ["0", "-0", "000", "0.0"],
        ["-1.5", "-01.50", "-15e-1"],
        ["1000", "1_000", "1e3"],
        [
            "0a1b2c3d-0000-4000-8000-00000000000f",
            "0A1B2C3D-0000-4000-8000-00000000000F",
            "0a1b2c3d00004000800000000000000f",
            "{0a1b2c3d-0000-4000-8000-00000000000f}",
            "urn:uuid:0a1b2c3d-0000-4000-8000-00000000000f",
            "0a1b-2c3d-0000-4000-8000-0000-0000-000f",
        ],
    ],
)
def test_spellings_of_a_capture_share_a_budget(build, sink, spellings):
    with build({"p": {"limit": "1/minute", "key": "id", "match": {"path": "/items/{id}"}}}, sink=sink) as limiter:
        assert all(limiter.check(Request(path=f"/items/{other}")) for other in ("70", "-7", "7a", "e", ".7"))
        assert [limiter.check(Request(path=f"/items/{id}")).allowed for id in spellings].count(True) == 1
        assert not limiter.hit("p", spellings[-1])
    assert {event.key for event in sink.rejections} == {spellings[0]}


@given(st.integers(-(10**40), 10**40), st.integers(-(10**40), 10**40))
def test_different_numbers_never_share_a_budget(first, second):
    assert (capture_value(str(first)) == capture_value(str(second))) == (first == second)
