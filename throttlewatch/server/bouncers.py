"""The part of CrowdSec's local API that its bouncers call, so that firewalls, proxies and CDNs enforce our blocks."""

import asyncio
import heapq
import ipaddress
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count, takewhile
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response

from throttlewatch.server.people.access import Access, address_of
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.override_records import Override
from throttlewatch.state.people_records import Actor
from throttlewatch.state.tables import overrides

ORIGIN = "throttlewatch"
_FRESH_SECONDS = 0.1
_ENDED_KEPT = timedelta(days=1)
"""A bouncer that was out of touch for less than this still hears what to lift."""
_MOST_BOUNCERS = 10_000


class BlockJournal:
    """The blocks on addresses, in force or lately ended, by address or network in the order of their last change."""

    def __init__(self) -> None:
        self.position = 0
        self._positions = count(1)
        self._cursor = ""
        self._by_id: dict[str, Override] = {}
        self._by_network: dict[str, dict[str, Override]] = defaultdict(dict)
        self._changed_at: dict[str, int] = {}
        self._ends: list[tuple[datetime, str]] = []
        self._prefix_lengths: set[str] = set()

    def refresh(self, state: StateDatabase, now: datetime) -> None:
        with state.reading() as db:
            cursor, ids, changed = overrides.latest_cursor(db), list[str](), list[Override]()
            if cursor != self._cursor:
                if (number := overrides.change_at(db, self._cursor)) is None:
                    ids, changed = list(self._by_id), overrides.in_force(db, now - _ENDED_KEPT, action="block")
                else:
                    ids, changed = overrides.changed_after(db, number)
        self._cursor = cursor
        erased = {id: replace(self._by_id[id], expires_at=now) for id in ids if id in self._by_id}
        for block in (erased | {each.id: each for each in changed if each.action == "block" and each.ip}).values():
            self._by_id[block.id] = self._by_network[block.ip][block.id] = block
            self._prefix_lengths.add(block.ip.partition("/")[2])
            self._note_change(block.ip)
            heapq.heappush(self._ends, (block.expires_at, block.id))
        while self._ends and self._ends[0][0] <= now:
            at, id = heapq.heappop(self._ends)
            if (known := self._by_id.get(id)) and at == known.expires_at:
                self._note_change(known.ip)
                heapq.heappush(self._ends, (at + _ENDED_KEPT, id))
            elif known and at == known.expires_at + _ENDED_KEPT:
                del self._by_id[id], self._by_network[known.ip][id]
                if not self._by_network[known.ip]:
                    del self._by_network[known.ip], self._changed_at[known.ip]

    def _note_change(self, network: str) -> None:
        self._changed_at.pop(network, None)
        self._changed_at[network] = self.position = next(self._positions)

    def changed_after(self, position: int) -> Iterable[str]:
        return takewhile(lambda network: self._changed_at[network] > position, reversed(self._changed_at))

    def around(self, inner: ipaddress.IPv4Network | ipaddress.IPv6Network) -> Iterator[str]:
        """The names under which a block on all of it could be filed."""
        for length in {int(length or inner.max_prefixlen) for length in self._prefix_lengths}:
            if length <= inner.prefixlen:
                outer = inner.supernet(new_prefix=length)
                yield str(outer if outer.num_addresses > 1 else outer.network_address)

    def longest(self, networks: Iterable[str], service: str) -> Iterator[Override]:
        """A bouncer keeps one entry for each, so it must not hear that a short block has ended beside a long one."""
        for network in networks:
            if blocks := [each for each in self._by_network.get(network, {}).values() if each.service in ("", service)]:
                yield max(blocks, key=lambda block: block.expires_at)


def _decisions(blocks: Iterable[Override], now: datetime, query: Mapping[str, str]) -> tuple[list[Any], list[Any]]:
    """Those in force and those that have ended, under CrowdSec's filters."""
    names = "scope", "scopes", "type", "value", "origins", "scenarios_containing", "scenarios_not_containing"
    asked = {name: query[name].lower().split(",") for name in names if query.get(name)}
    found: tuple[list[Any], list[Any]] = [], []
    for block in blocks:
        scope, scenario = "Range" if "/" in block.ip else "Ip", f"{ORIGIN}/{block.rule or 'block'}"
        own = (
            dict(zip(names, (scope, scope, "ban", block.ip, ORIGIN, scenario, scenario), strict=True)) if asked else {}
        )
        if all(_passes(name, own[name].lower(), words) for name, words in asked.items()):
            seconds = math.ceil((block.expires_at - now).total_seconds())
            decision = {"id": block.change, "origin": ORIGIN, "type": "ban", "scope": scope, "value": block.ip}
            found[seconds <= 0].append(decision | {"scenario": scenario, "duration": f"{seconds}s"})
    return found


def _passes(name: str, text: str, words: list[str]) -> bool:
    return any(word in text for word in words) != ("_not_" in name) if name.endswith("containing") else text in words


def router(state: StateDatabase, access: Access) -> APIRouter:
    routes, journal, turn = APIRouter(prefix="/v1", include_in_schema=False), BlockJournal(), asyncio.Lock()
    positions: dict[tuple[str, ...], int] = {}
    fresh = 0.0, access.sessions.now()

    async def bouncer(request: Request) -> Actor:
        """CrowdSec answers 403 to every wrong key."""
        try:
            actor = await access.identify(request.headers.get("x-api-key", "").strip(), address_of(request))
        except HTTPException as error:
            raise HTTPException(403, error.detail) from None
        if not (actor and actor.may("bouncer")):
            raise HTTPException(403, "send a token with the role bouncer as `X-Api-Key`")
        return actor

    async def refreshed() -> datetime:
        """The time as of which the journal is right. However many ask, the database is read ten times a second."""
        nonlocal fresh
        if time.monotonic() >= fresh[0]:
            await access.offload(journal.refresh, state, now := access.sessions.now())
            fresh = time.monotonic() + _FRESH_SECONDS, now
        return fresh[1]

    @routes.api_route("/decisions/stream", methods=["GET", "HEAD"])
    async def stream(request: Request, actor: Annotated[Actor, Depends(bouncer)]) -> Response:
        """A bouncer that this process does not know, as after a restart, is told everything again."""
        query = dict(request.query_params)
        is_starting = query.pop("startup", "").lower() == "true" or request.method == "HEAD"
        caller = actor.name, actor.address, request.headers.get("user-agent", "")[:256], str(query)[:256]

        def answer(position: int, now: datetime) -> bytes:
            new, deleted = _decisions(journal.longest(journal.changed_after(position), actor.service), now, query)
            return msgspec.json.encode({"new": new, "deleted": deleted})

        async with turn:
            now, position = await refreshed(), 0 if is_starting else positions.get(caller, 0)
            body = (
                answer(position, now) if position == journal.position else await access.offload(answer, position, now)
            )
            if len(positions) >= _MOST_BOUNCERS:
                positions.clear()
            if request.method == "GET":
                positions[caller] = journal.position
        return Response(body, media_type="application/json")

    @routes.api_route("/decisions", methods=["GET", "HEAD"])
    async def decisions(request: Request, actor: Annotated[Actor, Depends(bouncer)]) -> Response:
        query = request.query_params
        try:
            asked = (
                ipaddress.ip_network(text, strict=False) if (text := query.get("ip") or query.get("range")) else None
            )
        except ValueError:
            raise HTTPException(400, "`ip` takes an address, and `range` a network") from None
        if mapped := asked and asked.num_addresses == 1 and getattr(asked.network_address, "ipv4_mapped", None):
            asked = ipaddress.ip_network(mapped)

        def answer(networks: Iterable[str], now: datetime) -> bytes:
            return msgspec.json.encode(_decisions(journal.longest(networks, actor.service), now, query)[0] or None)

        def is_within(name: str) -> bool:
            return not asked or (
                (own := ipaddress.ip_network(name)).overlaps(asked) and own.prefixlen >= asked.prefixlen
            )

        async with turn:
            now = await refreshed()
            if asked and query.get("contains", "").lower() != "false":
                body = answer(journal.around(asked), now)
            else:
                body = await access.offload(answer, filter(is_within, journal.changed_after(0)), now)
        return Response(body, media_type="application/json")

    @routes.post("/usage-metrics", dependencies=[Depends(bouncer)])
    async def usage_metrics() -> Response:
        """Not kept. Newer bouncers log an error unless it is taken."""
        return Response(status_code=201)

    return routes
