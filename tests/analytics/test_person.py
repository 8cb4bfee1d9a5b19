"""The state is searched in Python and the events in ClickHouse, and both must find the same."""

import random
from ipaddress import ip_network

import pytest

from throttlewatch.analytics.admin.person import ErasedAddress, Name
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import clip

LONG = "Ann" * 100
SPELLINGS = {
    Name("Åsa@example.org"): (
        ["åsa@example.org", " ÅSA@EXAMPLE.ORG\t", "A\u030asa@example.org", "å\uff53a@example.org\u3000"],
        ["asa@example.org", "måsa@example.org.uk", ""],
    ),
    Name("Strauß", frozenset({"STRAUSS"})): (["strauss", "STRAUẞ"], ["STRAUSS", "straus"]),
    Name("o'neil (\\"): (["O'Neil (\\"], ["o'neil"]),
    Name("Ki\u017fs"): (["kiss", "\u212aISS"], ["kis"]),
    Name(LONG): ([clip(LONG), clip(LONG.upper())], ["Ann", clip("Bob" * 100)]),
    ErasedAddress(ip_network("203.0.113.7")): (
        ["203.0.113.7", "::ffff:203.0.113.7", "::FFFF:cb00:7107"],
        ["203.0.113.70", "203.0.113.0/24"],
    ),
    ErasedAddress(ip_network("2001:db8::7")): (
        ["2001:DB8:0::7", "2001:db8::/64", "2001:db8::/32", "2001:db8::4/126"],
        ["2001:db8::70", "2001:db8:1::/48", "::/0", "a/b"],
    ),
    ErasedAddress(ip_network("2001:db8:0:1::/64")): (["2001:db8:0:1::9", "2001:db8:0:1::/96"], ["2001:db8::/64"]),
}


def found_by_clickhouse(store, condition, texts):
    listed = ", ".join(map(string_literal, texts))
    return [bool(one) for one in store.value(f"SELECT arrayMap(text -> {condition}, materialize([{listed}]))")]


def test_each_spelling_is_known_and_no_other_name(server_store):
    for person, (own, others) in SPELLINGS.items():
        texts, expected = own + others, [True] * len(own) + [False] * len(others)
        assert list(map(person.is_value, texts)) == expected, person
        assert found_by_clickhouse(server_store, person.is_value_sql("text"), texts) == expected, person


def test_both_find_the_same_mentions(server_store):
    choose = random.Random(1).choice
    around = ["", " ", "'", '"', ", ", "=", ".", "x", "-", ":", "]:443", "\n"]
    for person, (own, others) in SPELLINGS.items():
        words = own + others
        texts = ["".join(choose(part) for part in (around, words, around, words, around)) for _ in range(150)]
        found = list(map(person.is_in_text, texts))
        assert set(found) == {True, False}, person
        in_sql = found_by_clickhouse(server_store, person.is_in_text_sql("text"), texts)
        assert [text for text, one, other in zip(texts, found, in_sql, strict=True) if one != other] == []
        assert not any(person.is_in_text(person.erased_from(text)) for text in texts)


def test_an_escaped_name_is_found_in_text(server_store):
    texts = ["by=Ann%40example.org", r'"\u0061nn@example.org"', "by=bob%40example.org"]
    assert found_by_clickhouse(server_store, Name("ann@example.org").is_in_text_sql("text"), texts) == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("client=Ann%40example.org&by=ip", "client=(erased)&by=ip"),
        ("ann@example.org,ann@example.org,ann@example.org.", "(erased),(erased),(erased)."),
        ("joann@example.org or ann@example.org.uk", "joann@example.org or ann@example.org.uk"),
        ("see \uff41nn@example.org", "(erased)"),
    ],
)
def test_only_the_mention_is_erased(text, left):
    assert Name("ann@example.org").erased_from(text) == left
