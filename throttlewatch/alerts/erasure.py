"""Removes a client or an address from the alert state."""

import dataclasses
from collections.abc import Collection

import msgspec

from throttlewatch.alerts.notify.outbox import decode_notice
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import actions, alerts, notices, silences

Top = dict[str, list[tuple[str, int]]]


def erase(db: Transaction, values: Collection[str]) -> set[str]:
    """Delete the alerts labelled with one of `values`, and every other mention. Returns the ids of those alerts."""

    def without(top: Top) -> Top:
        return {field: [entry for entry in entries if entry[0] not in values] for field, entries in top.items()}

    episodes = [alert.episode for alert in alerts.everything(db)]
    erased = {episode.id for episode in episodes if any(value in values for _, value in episode.labels)}
    alerts.delete(db, erased)
    alerts.update(db, ((episode, msgspec.structs.replace(episode, top=without(episode.top))) for episode in episodes))
    for queued in notices.pending(db):
        notice = decode_notice(notices.body(db, queued.id))
        if kept := [alert for alert in notice.alerts if set(alert.labels.values()).isdisjoint(values)]:
            notice.total -= len(notice.alerts) - len(kept)
            notice.alerts = [dataclasses.replace(alert, top=without(alert.top)) for alert in kept]
            notices.rewrite(db, queued.id, msgspec.json.encode(notice))
        else:
            notices.delete(db, queued.id)
    ended = {one.id for one in silences.everything(db) if not set(one.matchers.values()).isdisjoint(values)}
    silences.delete(db, ended)
    actions.erase_details(db, erased | ended)
    return erased
