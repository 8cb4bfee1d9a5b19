"""Decides who is told what, and keeps each notice until its receiver has taken it."""

import logging
import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from throttlewatch.alerts.notify.messages import Kind, Notice
from throttlewatch.alerts.notify.receivers import DeliveryError
from throttlewatch.alerts.records import Alert, to_time
from throttlewatch.alerts.rules import Rule
from throttlewatch.alerts.settings import HOUR_MS, MINUTE_MS, SECOND_MS, AlertSettings, Receiver
from throttlewatch.alerts.state import State, decode_episode, load_silences

LISTED_ALERTS = 50
BURST, BURST_PERIOD, PACE = 10, 5 * MINUTE_MS, MINUTE_MS
"""Past `BURST` notices of one rule and kind in `BURST_PERIOD`, further alerts are gathered into one every `PACE`."""
LONGEST_BACK_OFF = 5 * MINUTE_MS
ATTEMPTS_IF_REFUSED = 3
ALERTMANAGER_REFRESH = 2 * MINUTE_MS
"""Alertmanager drops an alert that is not sent again, and says nothing of one that resolves as soon as it comes."""

decode_notice = msgspec.json.Decoder(Notice).decode
log = logging.getLogger(__name__)


def as_alert(row: sqlite3.Row, **more: Any) -> Alert:
    acknowledged_at = None if row["acknowledged_at"] is None else to_time(row["acknowledged_at"])
    episode = decode_episode(row["episode"])
    return episode.as_alert(acknowledged_at=acknowledged_at, acknowledged_by=row["acknowledged_by"], **more)


def plan(db: sqlite3.Connection, settings: AlertSettings, rules: Sequence[Rule], now: int) -> None:
    """Queue a notice for each receiver, rule and kind that has news, in the transaction that stores the news."""
    silences = load_silences(db, now)
    told: dict[str, dict[str, sqlite3.Row]] = defaultdict(dict)
    for last in db.execute(
        """SELECT alert, told.receiver, kind, created_at, finished_at
           FROM alerts CROSS JOIN told ON alert = alerts.id JOIN notices ON notices.id = notice WHERE settled = 0"""
    ):
        told[last["alert"]][last["receiver"]] = last
    news: dict[tuple[str, str, Kind], list[sqlite3.Row]] = defaultdict(list)
    known_firing: dict[tuple[str, str], set[str]] = defaultdict(set)
    due: set[tuple[str, str, Kind]] = set()
    unsettled = [
        (row, decode_episode(row["episode"]).all_labels) for row in db.execute("SELECT * FROM alerts WHERE settled = 0")
    ]
    firing_labels = {frozenset(labels.items()) for row, labels in unsettled if not row["resolved"]}
    for row, labels in unsettled:
        silenced = any(silence.covers(labels) for silence in silences)
        routed = settings.receivers_for(labels)
        settled = row["resolved"]
        for name, receiver in settings.receivers.items():
            last = told[row["id"]].get(name)
            if last and last["kind"] != "resolved":
                known_firing[name, row["rule"]].add(row["id"])
            if receiver.alertmanager and row["resolved"] and frozenset(labels.items()) in firing_labels:
                continue  # It knows an alert by its labels, so this one's end would end the other.
            if kind := _news(row, last, receiver, name in routed, silenced):
                settled = False
                news[name, row["rule"], kind].append(row)
                if not last or _is_time(kind, last, receiver, settings, now):
                    due.add((name, row["rule"], kind))
        if settled:
            db.execute("UPDATE alerts SET settled = 1 WHERE id = ?", [row["id"]])
    descriptions = {rule.name: rule.description for rule in rules}
    for name, rule, kind in sorted(due):  # Firing comes before resolved, so `known_firing` is complete by then.
        receiver, rows = settings.receivers[name], news[name, rule, kind]
        if kind != "reminder" and _must_wait(db, name, rule, kind, now):
            continue
        ids, firing = {row["id"] for row in rows}, known_firing[name, rule]
        firing = known_firing[name, rule] = firing - ids if kind == "resolved" else firing | ids
        alerts = sorted(map(as_alert, rows), key=lambda alert: (-alert.value, alert.fired_at, alert.id))
        listed = alerts if receiver.alertmanager or receiver.syslog else alerts[:LISTED_ALERTS]
        notice = Notice(
            str(uuid.uuid4()), name, rule, descriptions.get(rule, ""), kind, listed, len(alerts), len(firing)
        )
        queued = db.execute(
            "INSERT INTO notices (receiver, rule, kind, body, created_at) VALUES (?, ?, ?, ?, ?)",
            [name, rule, kind, msgspec.json.encode(notice), now],
        )
        db.executemany("REPLACE INTO told VALUES (?, ?, ?)", [(alert, name, queued.lastrowid) for alert in ids])
    for row in db.execute("SELECT id, receiver FROM notices WHERE finished_at IS NULL").fetchall():
        if row["receiver"] not in settings.receivers:
            _finish(db, row["id"], now, "the receiver was removed from the settings")


def _news(
    alert: sqlite3.Row, last: sqlite3.Row | None, receiver: Receiver, routed: bool, silenced: bool
) -> Kind | None:
    """What a receiver has yet to hear. An alert that is over before anyone was told is still announced."""
    if last is None or (last["kind"] == "resolved" and not alert["resolved"]):
        return "firing" if routed and not silenced else None
    if alert["resolved"]:
        return "resolved" if receiver.send_resolved and last["kind"] != "resolved" else None
    wanted = (alert["acknowledged_at"] is None and not silenced) or receiver.alertmanager
    return "reminder" if routed and wanted and last["finished_at"] is not None else None


def _is_time(kind: Kind, last: sqlite3.Row, receiver: Receiver, settings: AlertSettings, now: int) -> bool:
    if last["finished_at"] is None:
        return not receiver.alertmanager or kind == "firing"
    age: int = now - last["finished_at"]
    if receiver.alertmanager:
        return kind == "firing" or age >= ALERTMANAGER_REFRESH or (kind == "resolved" and last["kind"] == "reminder")
    return kind != "reminder" or 0 < settings.remind_every <= age


def _must_wait(db: sqlite3.Connection, receiver: str, rule: str, kind: Kind, now: int) -> bool:
    count, latest = db.execute(
        """SELECT count(), max(created_at) FROM notices
           WHERE created_at BETWEEN ? AND ? AND receiver = ? AND rule = ? AND kind = ?""",
        [now - BURST_PERIOD, now, receiver, rule, kind],
    ).fetchone()
    return bool(count >= BURST and now - latest < PACE)


def deliver(state: State, receiver: str, send: Callable[[Notice], None], now: Callable[[], int]) -> bool:
    """Try a receiver's next due notice, and return whether it was taken. Each rule's notices go in order.

    Success is recorded only afterwards, so a crash in between sends the same notice, with the same key, again.
    """
    with state.reading() as db:
        row = db.execute(
            """SELECT * FROM notices WHERE next_attempt_at <= ?
               AND id IN (SELECT min(id) FROM notices WHERE finished_at IS NULL AND receiver = ? GROUP BY rule)
               ORDER BY attempts, id LIMIT 1""",
            [now(), receiver],
        ).fetchone()
    if row is None:
        return False
    failure, attempts = None, row["attempts"] + 1
    try:
        send(decode_notice(row["body"]))
    except DeliveryError as error:
        failure = error
        log.warning(
            "the receiver %s did not take a notice of %s (attempt %d): %s", receiver, row["rule"], attempts, error
        )
    with state.writing() as db:
        db.execute("UPDATE notices SET attempts = ? WHERE id = ?", [attempts, row["id"]])
        if failure is None or (failure.permanent and attempts >= ATTEMPTS_IF_REFUSED):
            _finish(db, row["id"], now(), str(failure or ""))
        else:
            wait = max(min(SECOND_MS * 2 ** min(attempts, 20), LONGEST_BACK_OFF), min(failure.retry_after, HOUR_MS))
            db.execute(
                "UPDATE notices SET next_attempt_at = ?, error = ? WHERE id = ?",
                [now() + wait, str(failure), row["id"]],
            )
    return failure is None


def _finish(db: sqlite3.Connection, notice: int, now: int, error: str) -> None:
    db.execute("UPDATE notices SET finished_at = ?, error = ?, body = NULL WHERE id = ?", [now, error, notice])


def failing_receivers(db: sqlite3.Connection, now: int) -> dict[str, str]:
    """The last error of each receiver that has a notice to retry, or that refused one for good in the last hour."""
    rows = db.execute(
        """SELECT receiver, error FROM notices
           WHERE (finished_at IS NULL OR finished_at > ?) AND error != '' AND attempts > 0 ORDER BY id""",
        [now - HOUR_MS],
    )
    return {row["receiver"]: row["error"] for row in rows}
