"""A real Apache Kafka broker on loopback."""

import hashlib
import json
import subprocess
from pathlib import Path

from filelock import FileLock

from tests.support.maven import jars
from tests.support.services import Process, free_port, require

VERSION = "4.4.0"
USER, PASSWORD = "emitter", "p@ss/word"
TOKEN_ISSUER = "https://id.example"


def libraries():
    return jars(f"kafka-{VERSION}", f"org.apache.kafka:kafka_2.13:{VERSION}")


def compiled(source):
    """The class path for one of the Java files beside this module. Its classes are kept in `.cache/`."""
    path, source = f"{libraries()}/*", Path(__file__).with_name(source)
    classes = libraries().with_name(f"{source.stem}-{VERSION}-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}")
    with FileLock(f"{classes}.lock"):
        if not (classes / f"{source.stem}.class").exists():
            command = [require("javac", "default-jdk-headless"), "-J-XX:TieredStopAtLevel=1", "-proc:none", "-cp", path]
            subprocess.run([*command, "-d", classes, source], check=True, capture_output=True)
    return f"{path}:{classes}"


def produce_with_java(directory, address, topic, records):
    """`records` are pairs of a `compression.type` and a value, which Apache's own producer sends in order."""
    arguments = []
    for number, (codec, value) in enumerate(records):
        (file := Path(directory, f"record-{number}")).write_bytes(value)
        arguments += [codec, file]
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", compiled("Produce.java"), "Produce"]
    subprocess.run([*command, address, topic, *arguments], check=True, capture_output=True)


class Broker(Process):
    """`kill` and `start` keep its data. `address` is plain; `tls_address` and `sasl_address` use `certificate`.

    In a cluster, it is `node` of those whose controllers listen on `voters`. `more` gives it further settings.
    """

    def __init__(self, directory, *, heap="384m", warm_up=False, node=1, voters=(), more=None, java_options=()):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        java = [require("java", "default-jre-headless"), f"-Xmx{heap}", "-XX:+UseSerialGC", "-cp", f"{libraries()}/*"]
        java += java_options
        if not warm_up:
            java.append("-XX:TieredStopAtLevel=1")  # Starts in half the time, and is slower under load.
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.tls_address, self.sasl_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        voters = voters or [f"127.0.0.1:{free_port()}"]
        controller = voters[node - 1]
        self.certificate, self.key = directory / "certificate.pem", directory / "key.pem"
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=kafka -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
        subprocess.run(
            [require("openssl"), *request, "-keyout", self.key, "-out", self.certificate],
            check=True,
            capture_output=True,
        )
        (directory / "keystore.pem").write_text(self.key.read_text() + self.certificate.read_text())
        listeners = f"PLAINTEXT://{self.address},SSL://{self.tls_address},SASL_SSL://{self.sasl_address}"
        security = "org.apache.kafka.common.security"
        settings = {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(f"{number}@{each}" for number, each in enumerate(voters, 1)),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "log.dirs": directory / "logs",
            "log.cleaner.dedupe.buffer.size": 2**21,
            "offsets.topic.replication.factor": len(voters),
            "offsets.topic.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            # A killed broker may register again only when its last session has run out.
            "broker.session.timeout.ms": 6000,
            "broker.heartbeat.interval.ms": 500,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": directory / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.certificate,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{security}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{security}.scram.ScramLoginModule required;",
        }
        if len(voters) == 1:  # A cluster's brokers would refuse each other until they had read the ACLs.
            settings["authorizer.class.name"] = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
            settings["allow.everyone.if.no.acl.found"] = "true"
        settings |= more(settings) if more else {}
        properties = directory / "server.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", "-t", "dGhyb3R0bGV3YXRjaC0wMQ", "-c", properties]
        scram = ["--add-scram", f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"]
        subprocess.run([*java, *storage, *scram], check=True, capture_output=True)
        super().__init__([*java, "kafka.Kafka", properties], directory / "kafka.log", port=port)


class TokenBroker(Broker):
    """It takes OAUTHBEARER too. Kafka's own validator checks tokens at `oauth_address`, which `key` must have signed.

    At `iam_address`, it takes those that a mock accepts. Each file in `iam_mocks` holds a mock's URL.
    """

    def __init__(self, directory):
        self.oauth_address, self.iam_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.iam_mocks, self._keys = Path(directory, "mocks"), Path(directory, "jwks.json")
        self.iam_mocks.mkdir(parents=True)
        options = ["-cp", compiled("AskTheMock.java"), f"-Dmocks={self.iam_mocks}"]
        options.append(f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self._keys.as_uri()}")
        super().__init__(directory, more=self._token_settings, java_options=options)

    def _token_settings(self, settings):
        from joserfc.jwk import RSAKey

        key = RSAKey.import_key(self.key.read_text(), {"kid": "one", "alg": "RS256"})
        self._keys.write_text(json.dumps({"keys": [key.as_dict(private=False)]}))
        listeners, protocols = (
            f"OAUTH://{self.oauth_address},IAM://{self.iam_address}",
            "listener.security.protocol.map",
        )
        added = {
            "listeners": f"{settings['listeners']},{listeners}",
            "advertised.listeners": f"{settings['advertised.listeners']},{listeners}",
            protocols: f"{settings[protocols]},OAUTH:SASL_SSL,IAM:SASL_SSL",
            "sasl.oauthbearer.jwks.endpoint.url": self._keys.as_uri(),
            "sasl.oauthbearer.expected.audience": "kafka",
            "sasl.oauthbearer.expected.issuer": TOKEN_ISSUER,
            "sasl.oauthbearer.clock.skew.seconds": 0,
        }
        package = "org.apache.kafka.common.security.oauthbearer"
        login = f'{package}.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        for name, handler in {"oauth": f"{package}.OAuthBearerValidatorCallbackHandler", "iam": "AskTheMock"}.items():
            added[f"listener.name.{name}.sasl.enabled.mechanisms"] = "OAUTHBEARER"
            added[f"listener.name.{name}.oauthbearer.connections.max.reauth.ms"] = 3_600_000
            added[f"listener.name.{name}.oauthbearer.sasl.jaas.config"] = login
            added[f"listener.name.{name}.oauthbearer.sasl.server.callback.handler.class"] = handler
        return added
