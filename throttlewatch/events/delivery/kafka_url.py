"""`kafka://[user:password@]host:port[,host:port]/topic[?options]`, as the emitter and the worker read it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from throttlewatch.workarounds import watch_kafka_bootstrap

DEFAULT_TOPIC = "throttlewatch.events"
OPTIONS = {
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl_mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"),
    "ssl_cafile": None,
    "ssl_certfile": None,
    "ssl_keyfile": None,
}


@dataclass(frozen=True)
class KafkaUrl:
    brokers: tuple[str, ...]
    topic: str
    security: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "KafkaUrl":
        """Raises ValueError with the cause, which never quotes a password."""
        parts = urlsplit(url)
        brokers = parts.netloc.rpartition("@")[2].split(",")
        addresses = [re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", broker) for broker in brokers]
        if parts.scheme != "kafka" or not all(found and 0 < int(found[2] or 9092) < 65536 for found in addresses):
            raise ValueError(f"expected a URL such as kafka://localhost:9092/{DEFAULT_TOPIC}")
        topic = parts.path.strip("/") or DEFAULT_TOPIC
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
            raise ValueError("a Kafka topic's name has up to 249 letters, digits, dots, dashes and underscores")
        security = _read_options(parts.query)
        if parts.username:
            password = unquote(parts.password or "") or os.environ.get("THROTTLEWATCH_KAFKA_PASSWORD")
            if not password:
                raise ValueError("the Kafka user needs a password, in the URL or in THROTTLEWATCH_KAFKA_PASSWORD")
            security = {"security_protocol": "SASL_SSL", "sasl_mechanism": "SCRAM-SHA-512", **security}
            security |= {"sasl_plain_username": unquote(parts.username), "sasl_plain_password": password}
        has_tls_files = any(name.startswith("ssl_") for name in security)
        protocol = security.setdefault("security_protocol", "SSL" if has_tls_files else "PLAINTEXT")
        if bool(parts.username) != (protocol.startswith("SASL") or "sasl_mechanism" in security):
            raise ValueError("SASL needs a user, as in kafka://user:password@host:9092/topic")
        if (parts.username and not protocol.startswith("SASL")) or (has_tls_files and not protocol.endswith("SSL")):
            raise ValueError(f"security_protocol={protocol} would ignore the URL's user or TLS files")
        return cls(tuple(brokers), topic, security)

    @property
    def client_options(self) -> dict[str, object]:
        """Keyword arguments for any kafka-python client."""
        return {
            "bootstrap_servers": list(self.brokers),
            "client_id": "throttlewatch",
            "reconnect_backoff_max_ms": 1000,
            **self.security,
        }

    def connect(self, kind: Callable[..., Any], **options: Any) -> Any:
        """A kafka-python client of this `kind`."""
        return self.connect_with_metadata(kind, **options)[0]

    def connect_with_metadata(self, kind: Callable[..., Any], **options: Any) -> tuple[Any, Any]:
        """The client, and the `ClusterMetadata` that it keeps up to date.

        Left to itself, a client that cannot connect leaks its thread and sockets, and reports any cause as a timeout.
        """
        from kafka.errors import KafkaConnectionError, KafkaTimeoutError

        networks: list[Any] = []
        causes: set[str] = set()

        def network(**config: Any) -> Any:
            networks.append(watch_kafka_bootstrap(config, lambda error: causes.add(str(error))))
            return networks[-1]

        try:
            client = kind(**self.client_options, bootstrap_timeout_ms=5000, kafka_client=network, **options)
        except Exception as error:
            # The last attempt is cut short by the deadline, which says nothing of the cause.
            reasons = sorted(cause for cause in causes.copy() if not re.search("Timeout|TimedOut", cause))
            for each in networks:
                each.close()
            if isinstance(error, KafkaTimeoutError) and reasons:
                text = "; ".join(reasons).replace("KafkaConnectionError: ", "")
                text = text.replace(
                    "socket disconnected", "the broker hung up: check the TLS options, user and password"
                )
                raise KafkaConnectionError(text) from None
            raise
        return client, networks[0].cluster

    def __str__(self) -> str:
        return f"kafka://{','.join(self.brokers)}/{self.topic}"


def _read_options(query: str) -> dict[str, str]:
    options = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in OPTIONS:
            raise ValueError(f"unknown Kafka option `{name}`; the options are {', '.join(OPTIONS)}")
        if (choices := OPTIONS[name]) and (value := value.upper()) not in choices:
            raise ValueError(f"`{name}` is one of {', '.join(choices)}")
        options[name] = value
    return options
