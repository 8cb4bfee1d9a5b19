"""Removes a client or an address from the alert state."""

import dataclasses
import sqlite3
from collections.abc import Collection

import msgspec

from throttlewatch.alerts.notify.outbox import decode_notice
from throttlewatch.alerts.state import decode_episode, load_silences

Top = dict[str, list[tuple[str, int]]]


def erase(db: sqlite3.Connection, values: Collection[str]) -> int:
    """Delete the alerts labelled with one of `values`, and every other mention. Returns how many alerts went."""

    def without(top: Top) -> Top:
        return {field: [entry for entry in entries if entry[0] not in values] for field, entries in top.items()}

    erased = []
    for row in db.execute("SELECT episode FROM alerts").fetchall():
        episode = decode_episode(row["episode"])
        if any(value in values for _, value in episode.labels):
            erased.append([episode.id])
        elif (top := without(episode.top)) != episode.top:
            episode.top = top
            db.execute("UPDATE alerts SET episode = ? WHERE id = ?", [msgspec.json.encode(episode), episode.id])
    for row in db.execute("SELECT id, body FROM notices WHERE finished_at IS NULL").fetchall():
        notice = decode_notice(row["body"])
        kept = [alert for alert in notice.alerts if set(alert.labels.values()).isdisjoint(values)]
        notice.total -= len(notice.alerts) - len(kept)
        notice.alerts = [dataclasses.replace(alert, top=without(alert.top)) for alert in kept]
        db.execute("UPDATE notices SET body = ? WHERE id = ?", [msgspec.json.encode(notice), row["id"]])
        if not kept:
            db.execute("DELETE FROM notices WHERE id = ?", [row["id"]])
    silences = [[one.id] for one in load_silences(db, 0) if not set(one.matchers.values()).isdisjoint(values)]
    db.executemany("DELETE FROM alerts WHERE id = ?", erased)
    db.executemany("DELETE FROM silences WHERE id = ?", silences)
    db.executemany("UPDATE actions SET detail = '(erased)' WHERE subject = ?", erased + silences)
    return len(erased)
