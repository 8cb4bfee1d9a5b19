"""OAUTHBEARER and MSK IAM, on a real broker. The token endpoint is ours, and so is the check of AWS's signature."""

import base64
import hashlib
import hmac
import json
import os
import re
import secrets
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey

from tests.ingest.test_worker import await_rows, early_refusal, short_waits, working  # noqa: F401
from tests.support.events import rejection
from tests.support.kafka import TOKEN_ISSUER
from tests.support.services import free_port, wait_for
from tests.support.trickle import Trickler
from throttlewatch.events.delivery import check_destination, open_sink
from throttlewatch.events.delivery.kafka_tokens import Token, TokenCache, TokenError
from throttlewatch.events.delivery.kafka_url import KafkaUrl

CLIENT, SECRET = "shop", "s3cr:t/+"
ACCESS_KEY, SECRET_KEY, SESSION_TOKEN, REGION = "AKIDEXAMPLE", "example/key+", "example/session=", "eu-west-1"
ASSUMED_ROLE = f"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
    <AccessKeyId>{ACCESS_KEY}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>
    <SessionToken>{SESSION_TOKEN}</SessionToken><Expiration>{{:%FT%TZ}}</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


@pytest.fixture(autouse=True)
def _no_aws_but_what_the_test_sets(monkeypatch, tmp_path):
    """No test may read the developer's credentials, or ask a metadata service for any."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "BOTO_")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def is_signed_for_msk(token):
    """Signature Version 4 for a presigned URL, worked out without AWS's libraries."""
    url = urlsplit(base64.urlsafe_b64decode(f"{token}==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    scope = f"{query['X-Amz-Date'][:8]}/{REGION}/kafka-cluster/aws4_request"
    canonical = ["GET", "/", urlencode(sorted(query.items()), quote_via=quote), f"host:{url.netloc}\n", "host"]
    digest = hashlib.sha256("\n".join([*canonical, hashlib.sha256().hexdigest()]).encode()).hexdigest()
    key = f"AWS4{SECRET_KEY}".encode()
    for part in (*scope.split("/"), "\n".join(["AWS4-HMAC-SHA256", query["X-Amz-Date"], scope, digest])):
        key = hmac.digest(key, part.encode(), "sha256")
    claims = url.netloc, query["Action"], query["X-Amz-Credential"], query["X-Amz-Security-Token"], signature
    host = f"kafka.{REGION}.amazonaws.com"
    return claims == (host, "kafka-cluster:Connect", f"{ACCESS_KEY}/{scope}", SESSION_TOKEN, key.hex())


class Issuer(ThreadingHTTPServer):
    def __init__(self, key_file):
        super().__init__(("127.0.0.1", 0), IssuerHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = RSAKey.import_key(Path(key_file).read_text())
        self.lifetime_seconds, self.granted = 3600, []

    def token(self):
        now = int(time.time())
        claims = {"sub": CLIENT, "aud": "kafka", "iss": TOKEN_ISSUER, "iat": now}
        claims["exp"] = now + self.lifetime_seconds
        return jwt.encode({"alg": "RS256", "kid": "one"}, claims, self.key)


class IssuerHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        basic = base64.b64encode(f"{CLIENT}:{quote(SECRET, safe='')}".encode()).decode()
        if self.path.startswith("/sts"):
            self.server.granted.append(form)
            self.answer(200, ASSUMED_ROLE.format(datetime.fromtimestamp(time.time() + 300, UTC)))
        elif self.path == "/moved":
            self.answer(302, {})
        elif (self.headers["Authorization"], form["grant_type"]) != (f"Basic {basic}", "client_credentials"):
            self.answer(401, {"error": "invalid_client"})
        else:
            self.server.granted.append(form)
            self.answer(200, {"access_token": self.server.token(), "expires_in": str(self.server.lifetime_seconds)})

    def do_GET(self):
        self.answer(200 if is_signed_for_msk(self.path[1:]) else 403, {})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Location", "/token")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def issuer(broker):
    with Issuer(broker.key) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        (listed := Path(broker.iam_mocks, str(server.server_port))).write_text(server.url)
        yield server
        listed.unlink()
        server.shutdown()


def url_of(broker, address, user="", **options):
    query = urlencode({"ssl_cafile": broker.certificate, **options})
    return f"kafka://{user}{address}/test-{secrets.token_hex(6)}?{query}"


def with_secret(broker, issuer, secret=SECRET, **options):
    options = {"oauth_token_url": f"{issuer.url}/token", **options}
    return url_of(broker, broker.oauth_address, f"{CLIENT}:{quote(secret, safe='')}@", **options)


def with_iam(broker, monkeypatch, secret_key=SECRET_KEY):
    if secret_key:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret_key)
        monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    return url_of(broker, broker.iam_address, sasl_mechanism="aws_msk_iam", aws_region=REGION)


@pytest.mark.long
def test_events_go_on_past_the_end_of_each_token(store, broker, issuer, monkeypatch):
    monkeypatch.setattr(issuer, "lifetime_seconds", 3)
    url = with_secret(broker, issuer, oauth_scope="events write", oauth_extensions="logicalCluster:lkc-1")
    with working(store, url, kafka_partitions=1), closing(open_sink(url)) as sink:
        sink.send([rejection()])
        await_rows(store, 1)
        expired_at = time.time() + 3
        wait_for(lambda: time.time() > expired_at, "the first tokens to expire")
        sink.send([rejection()])
        await_rows(store, 2)
    assert len(issuer.granted) > 2
    assert issuer.granted[-1] == {"grant_type": "client_credentials", "scope": "events write"}


@pytest.mark.long
@pytest.mark.parametrize("source", ["file", "IAM"])
def test_a_token_from_a_file_or_signed_for_msk(store, broker, issuer, tmp_path, monkeypatch, source):
    (file := tmp_path / "token").write_text(f"{issuer.token()}\r\n")
    url = url_of(broker, broker.oauth_address, oauth_token_file=file)
    url = url if source == "file" else with_iam(broker, monkeypatch)
    with working(store, url, kafka_partitions=1), closing(open_sink(url)) as sink:
        sink.send([rejection(), rejection()])
        await_rows(store, 2)


@pytest.mark.parametrize("fault", ["signature", "secret"])
@pytest.mark.usefixtures("early_refusal")
def test_a_refusal_is_named_with_no_secret_and_events_wait(store, broker, issuer, monkeypatch, caplog, fault):
    def complainers(cause):
        ours = [each for each in caplog.records if each.name.startswith("throttlewatch")]
        return {each.name for each in ours if re.search(cause, each.getMessage())}

    is_iam = fault == "signature"
    url = with_iam(broker, monkeypatch, "hunter2") if is_iam else with_secret(broker, issuer, "hunter2")
    # A broker that refuses a token often hangs up before its reason arrives.
    cause = "invalid_token|check the TLS options and the token" if is_iam else r"answered 401 \(invalid_client\)"
    with working(store, url), closing(open_sink(url)) as sink:
        sink.send([rejection()])
        wait_for(lambda: len(complainers(cause)) == 2, "both to name the cause")
        assert not sink.wait_delivered(0)
    assert "hunter2" not in caplog.text


def test_a_pod_s_role_keeps_its_session_name_and_so_its_principal(issuer, tmp_path, monkeypatch):
    environment = {
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/shop",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_ENDPOINT_URL": f"{issuer.url}/sts",
        "AWS_DEFAULT_REGION": REGION,
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(issuer, "granted", [])
    tokens, began = KafkaUrl.parse(f"kafka://127.0.0.1/t?aws_region={REGION}").tokens, time.time()
    for number in range(2):
        monkeypatch.setattr(time, "time", lambda later=number: began + later)
        (tmp_path / "token").write_text(f"rotated-{number}")
        tokens.renew_soon()
        assert is_signed_for_msk(tokens.token())
    assert {form["WebIdentityToken"] for form in issuer.granted} == {"rotated-0", "rotated-1"}
    assert len({form["RoleSessionName"] for form in issuer.granted}) == 1


def test_a_token_endpoint_that_trickles_is_cut_off(monkeypatch):
    monkeypatch.setattr("throttlewatch.events.delivery.kafka_tokens._TIMEOUT_SECONDS", 0.3)
    with Trickler() as slow:
        with pytest.raises(TokenError, match=r"did not finish within 0\.3 s|timed out"):
            KafkaUrl.parse(f"kafka://a:b@127.0.0.1/t?oauth_token_url=http://127.0.0.1:{slow.port}").tokens.token()
        assert not slow.connected.is_set() or slow.hung_up.wait(60)


def test_so_is_a_search_for_aws_credentials(monkeypatch):
    monkeypatch.setattr("throttlewatch.events.delivery.kafka_tokens._AWS_TIMEOUT_SECONDS", 0.3)

    def is_cut_off_once_connected():
        """The first searches may spend their time on loading botocore."""
        with pytest.raises(TokenError, match=r"not found within 0\.3 s"):
            KafkaUrl.parse(f"kafka://127.0.0.1/t?aws_region={REGION}").tokens.token()
        return slow.connected.is_set()

    with Trickler() as slow:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{slow.port}")
        wait_for(is_cut_off_once_connected, "a search to reach the endpoint")


def test_why_there_is_no_token_is_said(issuer, tmp_path):
    for url, cause in [
        (f"kafka://a:b@127.0.0.1/t?oauth_token_url={issuer.url}/moved", "answered 302"),
        (f"kafka://a:b@127.0.0.1/t?oauth_token_url=http://127.0.0.1:{free_port()}", "Connection refused"),
        (f"kafka://127.0.0.1/t?oauth_token_file={tmp_path}/absent", "No such file"),
        (f"kafka://127.0.0.1/t?aws_region={REGION}", "no AWS credentials"),
    ]:
        with pytest.raises(TokenError, match=cause):
            KafkaUrl.parse(url).tokens.token()


@pytest.mark.parametrize("name", ["b-1.shop.abc.c2.kafka", "boot-abc.c1.kafka-serverless"])
def test_the_region_is_read_from_the_brokers_name(monkeypatch, name):
    for variable, value in ("ACCESS_KEY_ID", ACCESS_KEY), ("SECRET_ACCESS_KEY", SECRET_KEY), ("REGION", "us-east-1"):
        monkeypatch.setenv(f"AWS_{variable}", value)
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    url = KafkaUrl.parse(f"kafka://{name}.{REGION}.amazonaws.com:9098/events?sasl_mechanism=AWS_MSK_IAM")
    assert (url.security["security_protocol"], is_signed_for_msk(url.tokens.token())) == ("SASL_SSL", True)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("kafka://k/t?compression=brotli", "is one of ZSTD, GZIP, NONE"),
        ("kafka://k/t?sasl_mechanism=OAUTHBEARER", "oauth_token_url"),
        ("kafka://k/t?oauth_token_url=https://id.example", "client-id:secret"),
        ("kafka://a:hunter2@k/t?oauth_token_url=http://id.example", "https://"),
        ("kafka://a:hunter2@k/t?oauth_scope=a&sasl_mechanism=PLAIN", "does not go with PLAIN"),
        ("kafka://k/t?oauth_token_file=a&security_protocol=SSL", "would ignore"),
        ("kafka://k/t?oauth_token_file=a&oauth_extensions=a", "is a list"),
        ("kafka://k/t?sasl_mechanism=AWS_MSK_IAM", "aws_region="),
        ("kafka://a:hunter2@k/t?aws_region=eu-west-1", "takes no user"),
    ],
)
def test_a_wrong_url_is_explained(url, message):
    with pytest.raises(ValueError, match=message) as raised:
        check_destination(url)
    assert "hunter2" not in str(raised.value)


def test_a_token_is_renewed_at_half_its_life_and_kept_to_its_end_while_that_fails():
    def fetch():
        if 100 <= now < 200:
            raise TokenError("away")
        return Token(f"of {now}", 100)

    cache, seen = TokenCache(fetch, lambda: now), []
    for now in (0, 49, 50, 100, 149, 150, 200):
        try:
            seen.append((now, cache.token()))
        except TokenError as error:
            seen.append((now, str(error)))
    assert [token for _, token in seen] == ["of 0", "of 0", "of 50", "of 50", "of 50", "away", "of 200"]
