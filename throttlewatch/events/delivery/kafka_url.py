"""`kafka://[user:password@]host:port[,host:port]/topic[?options]`, as the emitter and the worker read it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from throttlewatch.events.delivery import kafka_tokens
from throttlewatch.events.delivery.kafka_tokens import Token, TokenCache
from throttlewatch.workarounds import watch_kafka_bootstrap

DEFAULT_TOPIC = "throttlewatch.events"
OPTIONS = {
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl_mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"),
    "compression": ("ZSTD", "GZIP", "NONE"),
    "ssl_cafile": None,
    "ssl_certfile": None,
    "ssl_keyfile": None,
    "oauth_token_url": None,
    "oauth_scope": None,
    "oauth_audience": None,
    "oauth_token_file": None,
    "oauth_extensions": None,
    "aws_region": None,
}
_TOKEN_MECHANISMS = {"oauth_": "OAUTHBEARER", "aws_": "AWS_MSK_IAM"}
"""By the start of their options' names."""

_CONNECT_MS = 5000
_region_of = re.compile(r"\.kafka(?:-serverless)?\.([a-z\d-]+)\.amazonaws\.com").search


@dataclass(frozen=True)
class KafkaUrl:
    brokers: tuple[str, ...]
    topic: str
    security: dict[str, str] = field(repr=False)
    compression: str
    tokens: TokenCache | None = field(default=None, repr=False, compare=False)
    token_extensions: dict[str, str] = field(default_factory=dict)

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
        options = _read_options(parts.query)
        password = unquote(parts.password or "") or os.environ.get("THROTTLEWATCH_KAFKA_PASSWORD", "")
        if (user := unquote(parts.username or "")) and not password:
            raise ValueError("the Kafka user needs a password, in the URL or in THROTTLEWATCH_KAFKA_PASSWORD")
        mechanism = _mechanism(options, user)
        has_tls_files = any(name.startswith("ssl_") for name in options)
        protocol = options.get(
            "security_protocol", "SASL_SSL" if mechanism else "SSL" if has_tls_files else "PLAINTEXT"
        )
        uses_tokens = mechanism in _TOKEN_MECHANISMS.values()
        if not user and not uses_tokens and (mechanism or protocol.startswith("SASL")):
            raise ValueError("SASL needs a user, as in kafka://user:password@host:9092/topic")
        if (mechanism and not protocol.startswith("SASL")) or (has_tls_files and not protocol.endswith("SSL")):
            raise ValueError(f"security_protocol={protocol} would ignore the URL's user, SASL options or TLS files")
        security = {name: value for name, value in options.items() if name.startswith("ssl_")}
        security["security_protocol"] = protocol
        compression = options.get("compression", "zstd").lower()
        if uses_tokens:
            is_iam = mechanism == "AWS_MSK_IAM"
            fetch = _iam(options, user, brokers[0]) if is_iam else _oauth(options, user, password)
            security["sasl_mechanism"] = "OAUTHBEARER"
            return cls(tuple(brokers), topic, security, compression, TokenCache(fetch), _extensions(options))
        if mechanism:
            security |= {"sasl_mechanism": mechanism, "sasl_plain_username": user, "sasl_plain_password": password}
        return cls(tuple(brokers), topic, security, compression)

    @property
    def client_options(self) -> dict[str, object]:
        """Keyword arguments for any kafka-python client."""
        provider = self.tokens and kafka_tokens.token_provider(self.tokens, self.token_extensions)
        return {
            "bootstrap_servers": list(self.brokers),
            "client_id": "throttlewatch",
            "reconnect_backoff_max_ms": 1000,
            "sasl_oauth_token_provider": provider,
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
            client = kind(**self.client_options, bootstrap_timeout_ms=_CONNECT_MS, kafka_client=network, **options)
        except Exception as error:
            # The last attempt is cut short by the deadline, which says nothing of the cause.
            reasons = sorted(cause for cause in causes.copy() if not re.search("Timeout|TimedOut", cause))
            for each in networks:
                each.close()
            if self.tokens:
                self.tokens.renew_soon()
            if isinstance(error, KafkaTimeoutError) and reasons:
                text = "; ".join(reasons).replace("KafkaConnectionError: ", "")
                suspects = "options and the token" if self.tokens else "options, user and password"
                text = text.replace("socket disconnected", f"the broker hung up: check the TLS {suspects}")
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


def _mechanism(options: dict[str, str], user: str) -> str | None:
    mechanism = options.get("sasl_mechanism")
    for prefix, implied in _TOKEN_MECHANISMS.items():
        if name := next((name for name in options if name.startswith(prefix)), None):
            if mechanism not in (None, implied):
                raise ValueError(f"`{name}` does not go with {mechanism}")
            mechanism = implied
    return mechanism or ("SCRAM-SHA-512" if user else None)


def _oauth(options: dict[str, str], client_id: str, secret: str) -> Callable[[], Token]:
    url, path = options.get("oauth_token_url"), options.get("oauth_token_file")
    if path and not url and not client_id:
        return kafka_tokens.TokenFile(path)
    if path or not url or not client_id:
        raise ValueError(
            "OAUTHBEARER needs either kafka://client-id:secret@host/topic?oauth_token_url=URL, or only oauth_token_file"
        )
    endpoint = urlsplit(url)
    may_be_plain = kafka_tokens.is_loopback(url) or options.get("security_protocol") == "SASL_PLAINTEXT"
    if not endpoint.hostname or endpoint.username or endpoint.scheme not in ("https", *["http"] * may_be_plain):
        raise ValueError("`oauth_token_url` is an https:// URL with no user, since the client's secret is sent there")
    parameters = {name: options[f"oauth_{name}"] for name in ("scope", "audience") if f"oauth_{name}" in options}
    return kafka_tokens.ClientCredentials(url, client_id, secret, parameters, options.get("ssl_cafile"))


def _iam(options: dict[str, str], user: str, broker: str) -> Callable[[], Token]:
    if user or options.get("security_protocol") == "SASL_PLAINTEXT":
        raise ValueError("AWS_MSK_IAM takes no user and always uses TLS: it signs with the process's AWS credentials")
    if not find_spec("aws_msk_iam_sasl_signer"):
        raise ValueError("AWS_MSK_IAM needs another package: pip install 'throttlewatch[msk]'")
    in_name = _region_of(broker.lower())
    regions = options.get("aws_region"), in_name and in_name[1], *map(os.getenv, ("AWS_REGION", "AWS_DEFAULT_REGION"))
    if not (region := next(filter(None, regions), None)):
        raise ValueError("the broker's name holds no AWS region: add one, as in aws_region=eu-west-1")
    return kafka_tokens.MskIam(str(region))


def _extensions(options: dict[str, str]) -> dict[str, str]:
    pairs = [
        re.fullmatch(r"([A-Za-z]+):([!-~]+)", pair) for pair in options.get("oauth_extensions", "").split(",") if pair
    ]
    if not all(pairs):
        raise ValueError("`oauth_extensions` is a list such as logicalCluster:lkc-1,identityPoolId:pool-1")
    return {pair[1]: pair[2] for pair in pairs if pair}
