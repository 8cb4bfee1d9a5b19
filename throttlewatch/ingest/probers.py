"""Sends probes the way that applications send events: through this process's port, and into every Kafka partition."""

import http.client
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.writing.probes import probe_line
from throttlewatch.events.delivery.kafka_url import KafkaUrl

_HTTP_TIMEOUT_SECONDS = 60
_KAFKA_TIMEOUT_MS = 10_000


class HttpProber:
    def __init__(self, own_url: str, token: str, refused_senders: Callable[[], list[str]]) -> None:
        self._refused_senders = refused_senders
        self.routes, self.refusal = ["http"], ""
        self.address, self._headers = urlsplit(own_url).netloc, {"Authorization": f"Bearer {token}"}

    def send(self) -> None:
        with closing(http.client.HTTPConnection(self.address, timeout=_HTTP_TIMEOUT_SECONDS)) as connection:
            connection.request("POST", "/api/events", probe_line("http"), self._headers)
            response = connection.getresponse()
            answer = response.read().decode(errors="replace")
        if response.status != 200:
            raise ThrottlewatchError(f"a probe was answered with {response.status} {answer}")

    def intake_error(self) -> str:
        return ""

    def refused_senders(self) -> list[str]:
        return self._refused_senders()

    def close(self) -> None:
        """No connection is kept."""


class KafkaProber:
    def __init__(self, url: KafkaUrl, worker_error: Callable[[], str]) -> None:
        self.routes: list[str] = []
        self.address, self.refusal = str(url), ""
        self._url, self._worker_error = url, worker_error
        self._producer: Any = None

    def send(self) -> None:
        from kafka.errors import TopicAuthorizationFailedError

        try:
            self._send_to_each_partition()
            self.refusal = ""
        except TopicAuthorizationFailedError:
            if error := self._worker_error():
                raise ThrottlewatchError(error) from None
            self.routes, self.refusal = [], f"the account may not write to {self._url}"
        except Exception as error:
            self.close()
            raise ThrottlewatchError(f"cannot write to {self._url}: {error}") from None

    def intake_error(self) -> str:
        return self._worker_error()

    def refused_senders(self) -> list[str]:
        """Only the broker knows of those."""
        return []

    def close(self) -> None:
        from kafka.errors import KafkaError

        producer, self._producer = self._producer, None
        if producer:
            with suppress(KafkaError):
                producer.close(timeout=0)

    def _send_to_each_partition(self) -> None:
        from kafka import KafkaProducer

        self._producer = self._producer or self._url.connect(
            KafkaProducer,
            acks="all",
            allow_auto_create_topics=False,  # The worker creates it, with its partitions.
            delivery_timeout_ms=_KAFKA_TIMEOUT_MS,
            enable_idempotence=False,
            max_block_ms=_KAFKA_TIMEOUT_MS // 2,
            metadata_max_age_ms=_KAFKA_TIMEOUT_MS,
            metrics_enabled=False,
            request_timeout_ms=_KAFKA_TIMEOUT_MS // 2,
            retries=0,
        )
        routes = {number: f"kafka/{number}" for number in sorted(self._producer.partitions_for(self._url.topic))}
        self.routes = list(routes.values())
        sent = [
            self._producer.send(self._url.topic, probe_line(route), route.encode(), partition=number)
            for number, route in routes.items()
        ]
        self._producer.flush(2 * _KAFKA_TIMEOUT_MS / 1000)  # A producer with a record under way cannot be closed.
        for each in sent:
            each.get(0)
