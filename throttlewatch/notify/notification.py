"""What every kind of notification provides. A subclass gives its `tag`, and is stored as JSON under it."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Union

import msgspec

from throttlewatch.notify.settings import Receiver
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import StoredNotification

Revision = Callable[[Transaction], None]


class Message(NamedTuple):
    """For e-mail, chat and PagerDuty. Callers' text in it has been through `escape_markup`."""

    title: str
    text: str
    tone: str = "info"  # A severity, or "resolved".
    pagerduty_keys: Sequence[str] = ()  # It is sent under each.
    files: Mapping[str, bytes] = {}  # CSV attachments, by name.
    is_html: bool = False


class Medium(NamedTuple):
    """What one of Apprise's services can carry."""

    length: int = 32_768
    is_mail: bool = False
    is_html: bool = False


class CefEvent(NamedTuple):
    signature: str
    name: str
    severity: str
    fields: Mapping[str, object]


class Notification(msgspec.Struct):
    """One message to one receiver. `key` is its idempotency key. A new field needs a default."""

    key: str
    receiver: str

    def stored(self, now_ms: int) -> StoredNotification:
        """Its row in the outbox, which names its queue."""
        raise NotImplementedError

    def message(self, public_url: str) -> Message:
        raise NotImplementedError

    def message_for(self, public_url: str, medium: Medium) -> Message:
        """For a kind that does better than to be cut short."""
        return self.message(public_url)

    def webhook(self, public_url: str) -> dict[str, Any]:
        raise NotImplementedError

    def cef(self, public_url: str) -> list[CefEvent]:
        raise NotImplementedError

    def alertmanager(self, public_url: str, now: datetime) -> list[dict[str, Any]]:
        """The body of `POST /api/v2/alerts`. The settings route only alerts there."""
        raise NotImplementedError

    def revision(self, db: Transaction, queued: StoredNotification, receiver: Receiver, now_ms: int) -> Revision | None:
        """Asked before each attempt. If it is out of date, the change to the outbox that is made instead."""
        return None

    def prepare(self, db: Transaction, queued: StoredNotification) -> None:
        """Before each attempt, read whatever its message shows as it is at that time."""


def decode_notification(body: bytes) -> Notification:
    kinds: Any = Union[*(kind for base in Notification.__subclasses__() for kind in (base, *base.__subclasses__()))]
    notification: Notification = msgspec.json.decode(body, type=kinds)
    return notification
