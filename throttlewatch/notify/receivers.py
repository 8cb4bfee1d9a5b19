"""Hands one notification to one receiver. Retries are the sender's job.

Receivers' URLs are secrets, and libraries quote them freely. So errors here are worded from a status or a kind of
exception alone, and the libraries' own logging is muted while they work for us.
"""

import hmac
import logging
import smtplib
import ssl
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http import HTTPStatus
from types import FrameType
from typing import Any, TypeVarTuple
from urllib.parse import urlsplit

import apprise
import msgspec
import requests
from apprise.attachment.memory import AttachMemory
from apprise.plugins.pagerduty import NotifyPagerDuty
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from throttlewatch import ThrottlewatchError, deadlines
from throttlewatch.notify import syslog
from throttlewatch.notify.notification import Medium, Message, Notification
from throttlewatch.notify.settings import Receiver
from throttlewatch.times import SECOND_MS, to_time

PING_SECONDS = 10
_MESSAGE_REFUSED = {HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY}
_SMTP_STEPS = {step.__code__ for step in (smtplib.SMTP.mail, smtplib.SMTP.rcpt, smtplib.SMTP.data)}
_SMTP_TOO_LARGE = 552
_NOTIFY_TYPES = {
    "info": apprise.NotifyType.INFO,
    "warning": apprise.NotifyType.WARNING,
    "critical": apprise.NotifyType.FAILURE,
    "resolved": apprise.NotifyType.SUCCESS,
}
# Apprise does not say what a service is for, so these go by its schemes.
_MAIL = {
    *("mailto", "acs", "brevo", "groundmail", "mailersend", "mailgun", "o365", "postmark", "resend", "sendgrid"),
    *("sendpulse", "ses", "smtp2go", "sparkpost"),
}
_ON_CALL = {
    *("pagerduty", "betterstack", "firehydrant", "goalert", "ilert", "incidentio", "jira", "opsgenie", "opsimate"),
    *("pagertree", "signl4", "spike", "squadcast", "victorops", "xmatters"),
}

_Arguments = TypeVarTuple("_Arguments")
_muted = ContextVar("muted", default=False)
for _name in ("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(lambda _record: not _muted.get())


class DeliveryError(ThrottlewatchError):
    """`permanent` means that the receiver is there and objects to this message.

    `partial` means that it took the message for some recipients and never will for the rest, so a retry repeats it.
    """

    def __init__(
        self, message: str, *, permanent: bool = False, partial: bool = False, retry_after_ms: int = 0
    ) -> None:
        super().__init__(message)
        self.permanent, self.partial, self.retry_after_ms = permanent, partial, retry_after_ms


def check_receiver(name: str, receiver: Receiver) -> None:
    """Raise for an Apprise URL that cannot work. Nothing is sent."""
    try:
        with _discreetly():
            if receiver.apprise:
                _apprise_service(receiver)
    except DeliveryError as error:
        raise ThrottlewatchError(f"receivers.{name}.apprise: {error}") from None


def opens_incidents(receiver: Receiver) -> bool:
    """Whether what it is sent stays open until it is resolved."""
    with suppress(DeliveryError), _discreetly():
        return bool(receiver.alertmanager or (receiver.apprise and _schemes(_apprise_service(receiver)) & _ON_CALL))
    return False


def send(receiver: Receiver, notification: Notification, public_url: str, now_ms: int) -> None:
    """Returns once the receiver has taken the notification, and raises `DeliveryError` within its `timeout` if not."""
    now, seconds = to_time(now_ms), receiver.timeout / SECOND_MS
    with _discreetly():
        if receiver.webhook:
            body = msgspec.json.encode(notification.webhook(public_url))
            headers = {"Idempotency-Key": notification.key}
            if receiver.secret:
                signed = b"%d.%b" % (now_ms // SECOND_MS, body)
                digest = hmac.digest(receiver.secret.get_secret_value().encode(), signed, "sha256").hex()
                headers["X-Throttlewatch-Signature"] = f"t={now_ms // SECOND_MS},v1={digest}"
            _within(seconds, _post, receiver, receiver.webhook.get_secret_value(), body, headers)
        elif receiver.alertmanager:
            base = urlsplit(receiver.alertmanager.get_secret_value())
            url = base._replace(path=base.path.rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts").geturl()
            _within(seconds, _post, receiver, url, msgspec.json.encode(notification.alertmanager(public_url, now)), {})
        elif receiver.syslog:
            _within(seconds, syslog.send, receiver.syslog, notification.cef(public_url), now, seconds)
        else:
            service = _apprise_service(receiver)
            _within(seconds, _notify, service, notification.message_for(public_url, _medium(service)))


def ping(url: str) -> None:
    def get() -> None:
        with requests.get(url, timeout=PING_SECONDS, stream=True) as response:
            _check(response)

    with _discreetly():
        _within(PING_SECONDS, get)


def _within(seconds: float, exchange: Callable[[*_Arguments], None], *arguments: *_Arguments) -> None:
    deadlines.watch_new_connections()
    deadlines.within(seconds, lambda: exchange(*arguments))


@contextmanager
def _discreetly() -> Iterator[None]:
    muting = _muted.set(True)
    try:
        yield
    except DeliveryError:
        raise
    except Exception as error:
        raise DeliveryError(_cause(error)) from None
    finally:
        _muted.reset(muting)


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return (isinstance(error, OSError) and error.strerror) or f"failed with {type(error).__name__}"


def _post(receiver: Receiver, url: str, body: bytes, headers: Mapping[str, str]) -> None:
    own = {name: value.get_secret_value() for name, value in receiver.headers.items()}
    with requests.post(
        url,
        data=body,
        headers={"Content-Type": "application/json", "User-Agent": "Throttlewatch", **own, **headers},
        timeout=receiver.timeout / SECOND_MS,
        allow_redirects=False,  # A redirected POST becomes a GET, whose 200 would pass for a delivery.
        stream=True,
    ) as response:
        _check(response)


def _check(response: requests.Response) -> None:
    if 200 <= response.status_code < 300:
        return
    seconds = 0.0
    with suppress(InvalidHeader):
        seconds = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    permanent = response.status_code in _MESSAGE_REFUSED
    raise DeliveryError(
        f"answered {response.status_code}", permanent=permanent, retry_after_ms=round(seconds * SECOND_MS)
    )


def _apprise_service(receiver: Receiver) -> apprise.NotifyBase:
    assert receiver.apprise
    # With a timeout of its own, Apprise would send on another thread.
    asset = apprise.AppriseAsset(app_id="Throttlewatch", app_desc="Throttlewatch", async_mode=False, service_timeout=0)
    service = apprise.Apprise.instantiate(receiver.apprise.get_secret_value(), asset=asset)
    if service is None:
        raise DeliveryError("Apprise does not accept this URL")
    service.socket_connect_timeout = service.socket_read_timeout = receiver.timeout / SECOND_MS
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # A service refuses what is too long, on every retry.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return service


def _schemes(service: apprise.NotifyBase) -> set[str]:
    return set(apprise.URLBase.schemas(service))  # type: ignore[no-untyped-call]


def _medium(service: apprise.NotifyBase) -> Medium:
    is_mail = bool(_schemes(service) & _MAIL)
    is_html = is_mail and service.resolve_format(apprise.NotifyFormat.HTML) == apprise.NotifyFormat.HTML
    # Apprise makes text longer as it converts it to a chat's markup.
    return Medium(service.body_maxlen if is_html else service.body_maxlen * 9 // 10, is_mail, is_html)


def _notify(service: apprise.NotifyBase, message: Message) -> None:
    if not isinstance(service, NotifyPagerDuty):
        _hand_over(service, message)
        return
    prefix = f"{service.dedup}/" if service.dedup else ""
    for key in message.pagerduty_keys:  # One that 0.1.0 opened is a rule's name alone, and had no prefix.
        service.action, service.dedup = "map", f"{prefix * ('/' in key)}throttlewatch/{key}"
        _hand_over(service, message)


def _hand_over(service: apprise.NotifyBase, message: Message) -> None:
    files = [AttachMemory(csv, name, "text/csv") for name, csv in message.files.items()]  # type: ignore[no-untyped-call]
    if files:  # It was made to fit, and truncating would drop every file but the first.
        service.overflow_mode = apprise.OverflowMode.UPSTREAM
    with _answers() as (responses, replies):
        taken = apprise.Apprise(service).notify(
            title=message.title,
            body=message.text,
            notify_type=_NOTIFY_TYPES[message.tone],
            body_format=apprise.NotifyFormat.HTML if message.is_html else apprise.NotifyFormat.TEXT,
            attach=files or None,
        )
    if not taken:
        for response in reversed(responses):
            if not response.ok:
                _check(response)
        _check_smtp(replies)
        raise DeliveryError(f"the {service.service_name} service could not be reached, or refused the message")


def _check_smtp(replies: list[tuple[str, int]]) -> None:
    if refusals := sorted(code for _, code in replies if code >= 400):
        partial = ("data", 250) in replies and refusals[0] >= 500
        cause = f"the mail server answered {refusals[0]}" + " for a recipient, and took it for the others" * partial
        raise DeliveryError(cause, permanent=refusals[0] == _SMTP_TOO_LARGE, partial=partial)


@contextmanager
def _answers() -> Iterator[tuple[list[requests.Response], list[tuple[str, int]]]]:
    """The HTTP responses and SMTP replies on this thread. Apprise says only that a service failed, and not how."""
    responses, replies, profiler = [], [], sys.getprofile()

    def observe(frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and type(value) is requests.Response:
            responses.append(value)
        elif event == "return" and type(value) is tuple and frame.f_code in _SMTP_STEPS:
            replies.append((frame.f_code.co_name, value[0]))

    sys.setprofile(observe)
    try:
        yield responses, replies
    finally:
        sys.setprofile(profiler)
