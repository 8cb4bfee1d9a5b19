"""What one new piece of a log adds to the store.

Snapshots add up, so a piece's rows count only its own lines, and an interval may have rows from several pieces. A
refusal that both of nginx's logs show ends as the error log's rejection, which names the zone, and is counted in the
access log's snapshots, which know the requests. Whichever log comes second retracts what stood in for it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from throttlewatch.analytics.writing.log_ledger import LoggedRefusal, LogLedger, Piece, Retraction
from throttlewatch.analytics.writing.writer import HISTORY_PREFIX
from throttlewatch.events import ALL_POLICIES, Origin, Rejection, Snapshot, clip
from throttlewatch.ingest.logs.describing import DEFAULT_STATUS, Describer
from throttlewatch.ingest.logs.entries import Entry, Record, Totals
from throttlewatch.ingest.logs.formats import combined
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.pairing import NGINX_STATUSES, partners, request_hash
from throttlewatch.limiter.policies.paths import OTHER

SNAPSHOT_SECONDS = 10
SOURCE_PREFIXES: dict[Origin, str] = {"import": HISTORY_PREFIX, "live": "log:"}


@dataclass
class Figures:
    """What a log's new lines held."""

    requests: int = 0
    refused: int = 0
    would_refuse: int = 0
    in_both_logs: int = 0
    in_totals: int = 0
    uncounted_429: int = 0
    uncounted_503: int = 0


class Change(Struct):
    """Applying it again changes nothing."""

    origin: Origin
    piece: Piece
    events: list[Rejection | Snapshot] = []
    logged_refusals: list[LoggedRefusal] = []
    retractions: list[Retraction] = []


@dataclass
class ChangeBuilder:
    """Builds one change. With `access_log_follows`, error lines leave their counting to the access log."""

    ledger: LogLedger
    describer: Describer
    format: Format
    change: Change
    can_retract: bool
    access_log_follows: bool

    def __post_init__(self) -> None:
        self.figures = Figures()
        self._source = SOURCE_PREFIXES[self.change.origin] + self.change.piece.stem
        self._retracted: dict[str, set[int]] = defaultdict(set)

    def build(self, records: Sequence[Record]) -> Change:
        if self.format.holds == "requests":
            self._add_requests(cast(Sequence[Entry], records))
        elif self.format.holds == "refusals":
            self._add_refusals(cast(Sequence[Entry], records))
        else:
            self._add_details_and_totals(records)
        change = self.change
        change.piece = replace(change.piece, next_seq=self._seq())
        change.retractions = [
            Retraction(self.format.holds == "refusals", source, sorted(seqs))
            for source, seqs in self._retracted.items()
        ]
        return change

    def _add_requests(self, entries: Sequence[Entry]) -> None:
        statuses, figures = self.describer.statuses, self.figures
        suspect = statuses | NGINX_STATUSES
        suspects = {at: entry for at, entry in enumerate(entries) if entry.status in suspect or entry.refused}
        refused = {
            at
            for at, entry in suspects.items()
            if entry.refused or (entry.refused is None and entry.status in statuses)
        }
        endpoints = self.describer.endpoints((entries[at] for at in refused), entries)
        logged_refusals = self._logged_refusals(suspects if self.format.paired else {})
        for at, logged in logged_refusals.items():
            logged.counted = at in refused
        found = dict(zip(logged_refusals, partners(self.ledger, list(logged_refusals.values())), strict=True))
        rejected: Counter[tuple[float, str, str]] = Counter()
        for at, entry in suspects.items():
            counted = at in refused
            if partner := found.get(at):
                figures.refused += 1
                figures.in_both_logs += 1
                counted = logged_refusals[at].counted = self._retract(partner, rows=2)
            elif counted:
                if logged_refusals:
                    logged_refusals[at].seq = self._seq()
                self._add_rejection(entry, entry.status)
            else:
                figures.uncounted_429 += entry.status == DEFAULT_STATUS
                figures.uncounted_503 += entry.status == 503
            if counted:
                rejected[entry.time // SNAPSHOT_SECONDS, endpoints[entry.path], entry.policy] += 1
        requests = Counter([(entry.time // SNAPSHOT_SECONDS, endpoints[entry.path], entry.policy) for entry in entries])
        for group, count in requests.items():
            self._add_counts(*group, count, rejected.get(group, 0))
        figures.requests = len(entries)

    def _add_refusals(self, entries: Sequence[Entry]) -> None:
        endpoints = self.describer.endpoints(entries, ())
        logged_refusals = self._logged_refusals({at: entry for at, entry in enumerate(entries) if entry.enforced})
        found = dict(zip(logged_refusals, partners(self.ledger, list(logged_refusals.values())), strict=True))
        log_only: Counter[tuple[float, str, str]] = Counter()
        to_count: dict[tuple[float, str, str, int | None], list[LoggedRefusal]] = defaultdict(list)
        for at, entry in enumerate(entries):
            interval, endpoint, partner = entry.time // SNAPSHOT_SECONDS, endpoints[entry.path], found.get(at)
            if not partner or self._retract(partner, rows=1):
                self._add_rejection(entry, partner.status if partner else self.describer.assumed_status)
            else:
                self.figures.refused += 1
            if not entry.enforced:
                log_only[interval, endpoint, entry.policy] += 1
            elif partner:
                self.figures.in_both_logs += 1
                if not partner.counted:  # The request is counted already, as one that was admitted.
                    interval = partner.second // SNAPSHOT_SECONDS
                    to_count[interval, endpoint, combined.FORMAT.policy, 0].append(logged_refusals[at])
            elif not self.access_log_follows:
                to_count[interval, endpoint, entry.policy, None].append(logged_refusals[at])
        for group, members in to_count.items():
            for logged in members:
                logged.seq, logged.counted = self._seq(), True
            self._add_counts(*group, len(members))
        for log_only_group, count in log_only.items():
            self._add_counts(*log_only_group, None, 0, count)

    def _add_details_and_totals(self, records: Sequence[Record]) -> None:
        """Details become rejections and totals become snapshots, so neither is added to the other."""
        self.describer.endpoints((record for record in records if isinstance(record, Entry)), ())
        for record in records:
            if isinstance(record, Totals):
                for policy, enforced, count in record.counts:
                    self.figures.in_totals += count * enforced
                    rejected, would_reject = (count, 0) if enforced else (0, count)
                    start = record.time / SNAPSHOT_SECONDS
                    self._add_counts(start, OTHER, policy, None, rejected, would_reject, record.seconds)
            else:
                for _ in range(record.repeats):
                    self._add_rejection(record, record.status)

    def _seq(self) -> int:
        return self.change.piece.next_seq + len(self.change.events)

    def _logged_refusals(self, entries: dict[int, Entry]) -> dict[int, LoggedRefusal]:
        piece, in_error_log = self.change.piece, self.format.holds == "refusals"
        logged_refusals = {
            at: LoggedRefusal(
                in_error_log,
                int(entry.time),
                request_hash(entry.ip, entry.method, entry.path),
                piece.log,
                f"{piece.stem}:{piece.first_record + at}",
                entry.status,
                source=self._source,
            )
            for at, entry in entries.items()
        }
        self.change.logged_refusals += logged_refusals.values()
        return logged_refusals

    def _retract(self, partner: LoggedRefusal, rows: int) -> bool:
        """Whether the rows that stood in for this line are gone, or never were."""
        if partner.seq >= 0 and self.can_retract:
            self._retracted[partner.source].update(range(partner.seq, partner.seq + rows))
        return partner.seq < 0 or self.can_retract

    def _add_rejection(self, entry: Entry, status: int) -> None:
        self.figures.refused += entry.enforced
        self.figures.would_refuse += not entry.enforced
        self.change.events.append(
            self.describer.rejection(entry, self._source, self._seq(), self.format.policy, status)
        )

    def _add_counts(
        self,
        interval: float,
        endpoint: str,
        policy: str,
        requests: int | None,
        rejected: int,
        would_reject: int = 0,
        seconds: int = SNAPSHOT_SECONDS,
    ) -> None:
        """Two snapshots: the policy's, and its share of all traffic."""
        source, seq, service = self._source, self._seq(), self.describer.service
        start = datetime.fromtimestamp(interval * SNAPSHOT_SECONDS, UTC)
        name = clip(policy) if policy and policy != ALL_POLICIES else self.format.policy
        self.change.events += (
            Snapshot(1, source, seq, start, service, seconds, name, endpoint, requests, rejected, would_reject),
            Snapshot(
                1, source, seq + 1, start, service, seconds, ALL_POLICIES, endpoint, requests, rejected, would_reject
            ),
        )
