"""Whom `forget` erases: recognises a name or an address in any of its forms.

Each test comes twice: in Python for the state database, and as a condition for ClickHouse, which has too many rows to
fetch. A property test holds the two equal.
"""

import json
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address
from urllib.parse import quote

from throttlewatch.analytics.queries.name_forms import folded_sql
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import clip
from throttlewatch.state.people_records import ERASED
from throttlewatch.text import fold

SHORTEST_IPV6_PREFIX = 16
_CUT = r"^(.{8,})…[0-9a-f]{16}$"  # What `clip` leaves of a long name.
_OPERATORS_LABELS = {
    *("name", "rule", "alertname", "severity", "service", "policy", "limit", "endpoint", "method", "country"),
    *("host", "topic", "receiver", "failing_rule", "intake", "disk", "cause", "setting", "key_kind"),
}
_ADDRESS_IN_TEXT = {
    4: r"\d+(?:\.\d+){3}",
    6: r"(?i)(?:\b[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}|:(?::[0-9a-f]{1,4}){1,7})(?:/\d+)?",
}


def _array(texts: Collection[str]) -> str:
    return f"CAST([{', '.join(map(string_literal, sorted(texts)))}], 'Array(String)')"


@dataclass(frozen=True)
class Name:
    """A user, an account or a client. `others` are client ids that differ from it only in their form."""

    text: str
    others: frozenset[str] = frozenset()

    @property
    def is_unique(self) -> bool:
        """An e-mail address means one person wherever it stands. `admin` or `ann` need not."""
        return "@" in self.text

    def is_value(self, value: str) -> bool:
        cut = re.match(_CUT, value)
        is_cut = bool(cut and fold(self.text).startswith(fold(cut[1])))
        return value not in self.others and (fold(value) in self._folded or is_cut)

    def may_be_in_sql(self, text: str) -> str:
        """A quick test that any text passes which holds them in some form, and most others fail."""
        plain = max(re.findall("[!-~]+", self.text.strip()[:64]), key=len, default="")
        marks = " OR ".join(f"position({text}, {string_literal(escape)})" for escape in "%\\")
        return f"(NOT isValidASCII({text}) OR {marks} OR positionCaseInsensitive({text}, {string_literal(plain)}))"

    def is_value_sql(self, value: str) -> str:
        folded = folded_sql(value)
        cut = f"extract({value}, {string_literal(_CUT)})"
        is_cut = (
            f"position({value}, '…') AND {cut} != '' AND startsWith({folded_sql(self._literal)}, {folded_sql(cut)})"
        )
        among = f"has(arrayMap(name -> {folded_sql('name')}, {_array(self._folded)}), {folded})"
        return f"({self.may_be_in_sql(value)} AND NOT has({_array(self.others)}, {value}) AND ({among} OR {is_cut}))"

    def owns_row_sql(self, columns: Collection[str]) -> str:
        return " OR ".join(map(self.is_value_sql, columns))

    def is_in_text(self, text: str) -> bool:
        return bool(
            re.search(self._pattern, text) or re.search(self._pattern, unicodedata.normalize("NFKC", text).casefold())
        )

    def erased_from(self, text: str) -> str:
        for _ in range(2):  # A match takes in the characters around it, which the next may share.
            text = re.sub(self._pattern, rf"\1{ERASED}\2", text)
        return ERASED if self.is_in_text(text) else text

    def is_in_text_sql(self, text: str) -> str:
        pattern = string_literal(self._pattern)
        return f"({self.may_be_in_sql(text)} AND (match({text}, {pattern}) OR match({folded_sql(text)}, {pattern})))"

    @property
    def _literal(self) -> str:
        return string_literal(clip(self.text, 4096))

    @cached_property
    def _folded(self) -> set[str]:
        return {fold(clip(self.text)), fold(clip(fold(self.text)))}

    @cached_property
    def _pattern(self) -> str:
        """The whole name, with any of its characters escaped as in JSON or a URL."""

        def any_way(character: str) -> str:
            cases = {character, character.lower(), character.upper()}
            ways = {way for case in cases for way in (case, json.dumps(case)[1:-1], quote(case, safe=""))}
            ways.add(rf"\u{ord(character):04x}")
            # The pattern ignores case, and two ways that match the same text would make it backtrack without end.
            ways = {way.casefold() if len(way.casefold()) == len(way) else way.lower() for way in ways}
            escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", way) for way in sorted(ways))
            return f"(?:{'|'.join(escaped)})"

        names = "|".join("".join(map(any_way, name)) for name in sorted({clip(self.text.strip()), *self._folded}))
        return rf"(?i)(^|[^0-9a-z_.@-])(?:{names})(\.?$|\.?[^0-9a-z_.@-])"


@dataclass(frozen=True)
class ErasedAddress:
    """One address, or all of an IPv6 prefix. Any wider prefix that a policy may count it under stands for it."""

    network: IPv4Network | IPv6Network
    is_unique = True

    def is_value(self, value: str) -> bool:
        if value in self._wider:
            return True
        try:
            address = ip_address(value.partition("/")[0] if self.network.version == 6 else value)
        except ValueError:
            return False
        return (getattr(address, "ipv4_mapped", None) or address) in self.network

    def may_be_in_sql(self, text: str) -> str:
        """A quick test that any text passes which holds it in some form, and most others fail."""
        if self.network.version == 6:
            return f"countSubstrings({text}, ':') > 1"
        dotted = r"\.0*".join(str(self.network[0]).split("."))
        return f"match({text}, {string_literal(f'(?i){dotted}|:ffff:')})"

    def is_value_sql(self, value: str) -> str:
        return f"(has({_array(self._wider)}, {value}) OR {self._is_within_sql(value)})"

    def owns_row_sql(self, columns: Collection[str]) -> str:
        """A neighbour's row names the same prefix, and is told apart by its `ip`."""
        wider = _array(self._wider)
        own = [f"({self._is_within_sql(column)} AND NOT has({wider}, {column}))" for column in columns]
        if {"client", "ip"} <= {*columns}:
            own.append(f"(has({wider}, client) AND (ip = '' OR ip = substringIndex(client, '/', 1)))")
        return " OR ".join(own)

    def is_in_text(self, text: str) -> bool:
        return self.erased_from(text) != text

    def erased_from(self, text: str) -> str:
        pattern = _ADDRESS_IN_TEXT[self.network.version]
        return re.sub(pattern, lambda found: ERASED if self.is_value(found[0]) else found[0], text)

    def is_in_text_sql(self, text: str) -> str:
        found = f"extractAll({text}, {string_literal(_ADDRESS_IN_TEXT[self.network.version])})"
        return f"({self.may_be_in_sql(text)} AND arrayExists(found -> {self.is_value_sql('found')}, {found}))"

    def _is_within_sql(self, value: str) -> str:
        address = f"substringIndex({value}, '/', 1)" if self.network.version == 6 else value
        first, last = (f"toIPv6('{end}')" for end in (self.network[0], self.network[-1]))
        return f"ifNull(toIPv6OrNull({address}) BETWEEN {first} AND {last}, false)"

    @cached_property
    def _wider(self) -> set[str]:
        lengths = range(SHORTEST_IPV6_PREFIX, self.network.prefixlen) if self.network.version == 6 else ()
        return {str(self.network.supernet(new_prefix=length)) for length in lengths}


Person = Name | ErasedAddress


def is_named_by(person: Person, label: str, value: str) -> bool:
    """By a label of an alert, a silence or an audit entry. A customer called `login` is not the policy of that name."""
    return (person.is_unique or label not in _OPERATORS_LABELS) and person.is_value(value)


def is_named_by_sql(person: Person, labels: str) -> str:
    """By any label of this map."""
    spared = _array(() if person.is_unique else _OPERATORS_LABELS)
    is_named = f"NOT has({spared}, label_name) AND {person.is_value_sql('label')}"
    return f"arrayExists((label_name, label) -> {is_named}, mapKeys({labels}), mapValues({labels}))"
