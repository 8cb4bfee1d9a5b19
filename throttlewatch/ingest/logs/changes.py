"""What one new piece of a log adds to the store.

Snapshots add up, so a piece's rows count only its own lines, and an interval may have rows from several pieces. A
refusal that both of nginx's logs show ends as the error log's rejection, with its zone and the access line's caller,
and is counted in the access log's snapshots, which know the requests. Whichever log comes second retracts what stood
in for it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from itertools import repeat
from operator import floordiv
from typing import cast

from msgspec import Struct, field
from msgspec.structs import replace

from throttlewatch.analytics.writing.log_ledger import LoggedRefusal, LogLedger, Piece, Retraction
from throttlewatch.analytics.writing.matching import OBSERVED_SECONDS
from throttlewatch.analytics.writing.reporters import HISTORY_PREFIX, LOG_PREFIX
from throttlewatch.events import ALL_POLICIES, Origin, Rejection, Snapshot, clip
from throttlewatch.ingest.logs.blocks import RequestColumns, WaitingLines
from throttlewatch.ingest.logs.entries import Entry, Record, Totals
from throttlewatch.ingest.logs.formats import combined
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.lines import one_for_each_request
from throttlewatch.ingest.logs.pairing import joined, partners, request_hash
from throttlewatch.ingest.logs.rejections import DEFAULT_STATUS, RejectionBuilder
from throttlewatch.limiter.policies.paths import OTHER

SOURCE_PREFIXES: dict[Origin, str] = {"import": HISTORY_PREFIX, "live": LOG_PREFIX}


@dataclass
class ImportCounts:
    """What a log's new lines held."""

    requests: int = 0
    refused: int = 0
    would_refuse: int = 0
    in_both_logs: int = 0
    in_totals: int = 0
    uncounted_429: int = 0
    uncounted_503: int = 0
    from_proxies: int = 0
    """Refusals in an access log whose caller is a trusted proxy itself."""
    from_unlisted_proxies: int = 0

    def __add__(self, other: "ImportCounts") -> "ImportCounts":
        return ImportCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class PieceChange(Struct):
    """Applying it again changes nothing. It is kept in a journal under these names, which an upgrade must read."""

    origin: Origin
    piece: Piece
    events: list[Rejection | Snapshot] = []
    logged_refusals: list[LoggedRefusal] = field(default_factory=list, name="sightings")
    retractions: list[Retraction] = []
    completed: list[Rejection] = []
    """An error log's rejections, now with what their access lines tell."""


@dataclass
class ChangeBuilder:
    """Builds one change. With `access_log_follows`, error lines leave their rows to the access log.

    `same_file` are the logs of the file's other formats, whose refusals are in its counts already.
    """

    ledger: LogLedger
    rejections: RejectionBuilder
    format: Format
    change: PieceChange
    can_retract: bool
    access_log_follows: bool
    same_file: Collection[str] = ()

    def __post_init__(self) -> None:
        self.counts = ImportCounts()
        self._source = SOURCE_PREFIXES[self.change.origin] + self.change.piece.stem
        self._next_seq = self.change.piece.next_seq
        self._retracted: dict[tuple[bool, str], set[int]] = defaultdict(set)

    def build(self, lines: WaitingLines) -> PieceChange:
        if self.format.holds == "requests":
            self._add_requests(lines.requests())
        elif self.format.holds == "refusals":
            self._add_refusals(one_for_each_request(cast(list[Entry], lines.whole.records)))
        else:
            self._add_details_and_totals(lines.whole.records)
        change = self.change
        change.piece = replace(change.piece, next_seq=self._next_seq)
        change.retractions = [Retraction(*place, sorted(seqs)) for place, seqs in self._retracted.items()]
        return change

    def _add_requests(self, requests: RequestColumns) -> None:
        statuses, counts, suspects = self.rejections.statuses, self.counts, requests.suspects
        refused = {
            at
            for at, entry in suspects.items()
            if entry.refused or (entry.refused is None and entry.status in statuses)
        }
        endpoints = self.rejections.endpoints((suspects[at] for at in refused), requests.paths)
        logged = self._logged_refusals(suspects if self.format.paired else {})
        for at, own in logged.items():
            own.counted = at in refused
        found = dict(zip(logged, partners(self.ledger, list(logged.values())), strict=True))
        rejected: Counter[tuple[float, str, str]] = Counter()
        for at, entry in suspects.items():
            counted = at in refused
            if partner := found.get(at):
                counts.refused += partner.log not in self.same_file
                counts.in_both_logs += 1
                counted = logged[at].counted = self._retract(partner)
                self._complete(partner, logged[at], entry)
            elif counted:
                if logged:
                    logged[at].seq = self._next_seq
                self._add_rejection(entry, entry.status)
            else:
                counts.uncounted_429 += entry.status == DEFAULT_STATUS
                counts.uncounted_503 += entry.status == 503
            if counted:
                rejected[entry.epoch_seconds // OBSERVED_SECONDS, endpoints[entry.path], entry.policy] += 1
                counts.from_proxies += not entry.forwarded_for and self.rejections.is_proxy(entry.ip)
                counts.from_unlisted_proxies += self.rejections.is_unlisted_proxy(entry)
        intervals = map(floordiv, requests.times, repeat(OBSERVED_SECONDS))
        groups = zip(intervals, map(endpoints.__getitem__, requests.paths), requests.policies, strict=True)
        for group, count in Counter(groups).items():
            self._add_counts(*group, count, rejected.get(group, 0))
        counts.requests = len(requests.times)

    def _complete(self, error: LoggedRefusal, access: LoggedRefusal, entry: Entry) -> None:
        """Write the error line's rejection, under its own identity."""
        if error.rejection_seq < 0 or not (error.deferred or self.can_retract):
            return
        # A deferred one has been written only if its access line is late, and live lines cannot wait to find out.
        if self.can_retract and not (error.deferred and self.change.origin == "live"):
            self._retracted[True, error.source].add(error.rejection_seq)
        whole = joined(error, access, entry.method, entry.path)
        self.change.completed.append(
            self.rejections.build(whole, error.source, error.rejection_seq, self.format.policy, whole.status)
        )

    def _add_refusals(self, entries: Sequence[Entry]) -> None:
        endpoints, counts = self.rejections.endpoints(entries), self.counts
        logged = self._logged_refusals({at: entry for at, entry in enumerate(entries) if entry.enforced})
        found = dict(zip(logged, partners(self.ledger, list(logged.values())), strict=True))
        log_only: Counter[tuple[float, str, str]] = Counter()
        to_count: dict[tuple[float, str, str, int | None], list[LoggedRefusal]] = defaultdict(list)
        for at, entry in enumerate(entries):
            interval, endpoint, own = entry.epoch_seconds // OBSERVED_SECONDS, endpoints[entry.path], logged.get(at)
            if not own:
                self._add_rejection(entry, self.rejections.assumed_status)
                log_only[interval, endpoint, entry.policy] += 1
            elif partner := found[at]:
                if self._retract(partner):
                    own.rejection_seq = self._next_seq
                    self._add_rejection(joined(own, partner, entry.method, entry.path), partner.status)
                else:
                    counts.refused += 1
                counts.refused -= partner.counted and partner.log in self.same_file
                counts.in_both_logs += 1
                if not partner.counted:  # The request is counted already, as one that was admitted.
                    interval = partner.second // OBSERVED_SECONDS
                    to_count[interval, endpoint, combined.FORMAT.policy, 0].append(own)
            elif self.access_log_follows:
                own.rejection_seq, own.deferred = self._take_seqs(1), True
                own.method, own.path = clip(entry.method, 32), clip(entry.path)
                counts.refused += 1
            else:
                own.rejection_seq = self._next_seq
                self._add_rejection(entry, self.rejections.assumed_status)
                to_count[interval, endpoint, entry.policy, None].append(own)
        for group, members in to_count.items():
            for member in members:
                member.seq, member.counted = self._next_seq, True
            self._add_counts(*group, len(members))
        for log_only_group, count in log_only.items():
            self._add_counts(*log_only_group, None, 0, count)

    def _add_details_and_totals(self, records: Sequence[Record]) -> None:
        """Details become rejections and totals become snapshots, so neither is added to the other."""
        self.rejections.endpoints(record for record in records if isinstance(record, Entry))
        for record in records:
            if isinstance(record, Totals):
                for policy, enforced, count in record.counts:
                    self.counts.in_totals += count * enforced
                    rejected, would_reject = (count, 0) if enforced else (0, count)
                    start = record.epoch_seconds / OBSERVED_SECONDS
                    self._add_counts(start, OTHER, policy, None, rejected, would_reject, record.seconds)
            else:
                for _ in range(record.repeats):
                    self._add_rejection(record, record.status)

    def _take_seqs(self, count: int) -> int:
        self._next_seq += count
        return self._next_seq - count

    def _logged_refusals(self, entries: dict[int, Entry]) -> dict[int, LoggedRefusal]:
        piece, in_error_log = self.change.piece, self.format.holds == "refusals"
        logged = {
            at: LoggedRefusal(
                in_error_log,
                int(entry.epoch_seconds),
                request_hash(entry.ip, entry.method, entry.path),
                piece.log,
                f"{piece.stem}:{piece.first_record}+{at}",
                entry.status,
                source=self._source,
                policy=clip(entry.policy),
                ip=self.rejections.caller(entry).text,
                forwarded_for=clip(entry.forwarded_for),
                user_agent=clip(entry.user_agent),
                request_id=clip(entry.request_id),
            )
            for at, entry in entries.items()
        }
        self.change.logged_refusals += logged.values()
        return logged

    def _retract(self, partner: LoggedRefusal) -> bool:
        """Whether the rows that stood in for this line are gone, or never were: two snapshots, or a rejection."""
        if partner.seq >= 0 and self.can_retract:
            rows = range(partner.seq, partner.seq + (2 if partner.in_error_log else 1))
            self._retracted[not partner.in_error_log, partner.source].update(rows)
        return partner.seq < 0 or self.can_retract

    def _add_rejection(self, entry: Entry, status: int) -> None:
        self.counts.refused += entry.enforced
        self.counts.would_refuse += not entry.enforced
        self.change.events.append(
            self.rejections.build(entry, self._source, self._take_seqs(1), self.format.policy, status)
        )

    def _add_counts(
        self,
        interval: float,
        endpoint: str,
        policy: str,
        requests: int | None,
        rejected: int,
        would_reject: int = 0,
        seconds: int = OBSERVED_SECONDS,
    ) -> None:
        """Two snapshots: the policy's, and its share of all traffic."""
        source, seq, service = self._source, self._take_seqs(2), self.rejections.service
        start = datetime.fromtimestamp(interval * OBSERVED_SECONDS, UTC)
        name = clip(policy) if policy and policy != ALL_POLICIES else self.format.policy
        self.change.events += (
            Snapshot(1, source, seq, start, service, seconds, name, endpoint, requests, rejected, would_reject),
            Snapshot(
                1, source, seq + 1, start, service, seconds, ALL_POLICIES, endpoint, requests, rejected, would_reject
            ),
        )
