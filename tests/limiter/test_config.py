import json
import re
import subprocess
import sys

import jsonschema
import pytest

from tests.support.limiter import admitted
from tests.support.services import ROOT, wait_for
from throttlewatch.config.yaml_file import read_yaml
from throttlewatch.limiter import ConfigError, Limiter, LimiterConfig
from throttlewatch.limiter.policies.schema import json_schema, load_config

PROFILES = """\
policies:
  public-api: {limit: 3/minute, algorithm: fixed_window}
profiles:
  lockdown:
    policies: {public-api: {limit: 1/300s}}
"""


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "limits.yaml").write_text(text)
        return tmp_path / "limits.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "amount", "period"),
    [
        ("30/minute", 30, 60),
        ("30/00:01:00", 30, 60),
        ("30 / Minute", 30, 60),
        ("30 per 2 minutes", 30, 120),
        ("5/300s", 5, 300),
        ("5/1h30m", 5, 5400),
        ("5/1d 2h", 5, 93_600),
        ("5/300", 5, 300),
        ("1,000/day", 1000, 86_400),
        ("1/1.00:00:00", 1, 86_400),
        ("2/0.5s", 2, 0.5),
        ("2/100ms", 2, 0.1),
    ],
)
def test_limits_as_people_write_them(file, text, amount, period):
    config = load_config(file(f"mode: off\npolicies:\n  p:\n    limit: {text}\n    algorithm: Token-Bucket\n"))
    assert (config.mode, config.policies["p"].limit) == ("off", (amount, period))
    assert LimiterConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("limit: 0/minute", "limit: must be from 1"),
        ("limit: 0, algorithm: concurrency", "limit: must be from 1"),
        ("limit: 5/0s", "limit: the period must be"),
        ("limit: 1.5/s", "limit: write a limit like"),
        ("limit: 5/fortnight", "limit: write a length of time"),
        ("limit: 5", "limit: needs a period"),
        ("limit: 5/s, algorithm: concurrency", "limit: a concurrency limit is a plain number"),
        ("limt: 5/s", "limt: unknown key"),
        ("limit: 5/s, limit: 6/s", "limit: repeats the key"),
        ("limit: 5/s, algorithm: leaky", "algorithm: Input should be 'fixed_window'"),
        ("limit: 5/s, burst: 9", "burst: only `algorithm: token_bucket`"),
        ("limit: 5/s, key: usr", "key: `usr` is not one of"),
        ("limit: 5/s, key: [global, ip]", "key: `global` stands alone"),
        ("limit: 5/s, key: captures", "key: `match` captures nothing"),
        ("limit: 5/s, status: 200", "status: Input should be greater"),
        ("limit: 5/s, queue: -1", "queue: Input should be greater"),
        ("limit: 5/s, costs: {/a: 6}", "costs./a: costs more than the whole budget"),
        ("limit: 5/s, networks: {office: 9/s}", "networks.office: the top-level `networks` has no such name"),
        ("limit: 5/s, match: {path: login}", "match.path: a path starts with /"),
        ("limit: 5/s, match: {path: /api/*}", "match.path: a path covers everything below it"),
        ("limit: 5/s, match: {regex: '('}", "match.regex: not a regular expression"),
        ("limit: 5/s, match: {methods: ['*']}", "match.methods.0: write an HTTP method"),
    ],
)
def test_a_bad_policy_is_refused_by_line_and_key(file, policy, message):
    with pytest.raises(ConfigError, match=re.escape(f"limits.yaml:3: policies.p.{message}")):
        load_config(file(f"service: shop\npolicies:\n  p: {{{policy}}}\n"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("servce: shop", "servce: unknown key"),
        ("store: 'mysql://root:hunter2@db'", "store: write `memory`"),
        ("events: ftp://example.org", "events: "),
        ("snapshot_seconds: 7", "snapshot_seconds: must divide 60"),
        ("trusted_proxies: [10.0.0.0/33]", "trusted_proxies: write an address"),
        ("trusted_proxies: true", "trusted_proxies: write an address"),
        ("identity: {user_header: X-PP-User}", "identity.user_header: any caller can send"),
        ("trusted_proxies: 1\nidentity: {user_header: X-PP-User}", "identity.user_header: any caller can send"),
        ("profile: lockdwn", "profile: no such profile"),
        ("profiles: {a: {policies: {p: {limit: 0/s}}}}", "profiles.a.policies.p.limit: must be from 1"),
        ("profiles: {a: {policies: {q: {queue: 1}}}}", "profiles.a.policies.q.limit: this key is required"),
        ("profiles: {a: {store: memory}}", "profiles.a.store: a profile cannot change this"),
    ],
)
def test_a_bad_setting_is_refused_by_line_and_key(file, line, message):
    with pytest.raises(ConfigError, match=r"limits.yaml:[23]: " + re.escape(message)) as refusal:
        load_config(file("policies: {p: {limit: 1/s}}\n" + line))
    assert "hunter2" not in str(refusal.value)


def test_an_empty_file_is_no_policy_file(file):
    with pytest.raises(ConfigError, match="policies: this key is required"):
        load_config(file(""))


def test_the_environment_overrides_any_value(file, monkeypatch):
    for name, value in {
        "POLICIES__PUBLIC_API__LIMIT": "60/minute",
        "POLICIES__PUBLIC_API__MATCH__METHODS": "get, post",
        "POLICIES__PUBLIC_API__MATCH__REGEX": "[/]a",
        "POLICIES__NEW": "{limit: 1/s, queue: 2}",
        "TRUSTED_PROXIES": "2",
        "EXCLUDE__NETWORKS": '["192.0.2.0/24"]',
        "MODE": "off",
        "SERVICE": "007",
    }.items():
        monkeypatch.setenv(f"THROTTLEWATCH_LIMITS__{name}", value)
    config = load_config(file(PROFILES))
    policy = config.policies["public-api"]
    assert (str(policy.limit), policy.algorithm, policy.match.methods) == ("60/minute", "fixed_window", ["GET", "POST"])
    assert (policy.match.regex, config.policies["new"].queue, config.trusted_proxies) == ("[/]a", 2, 2)
    assert (config.exclude.networks, config.mode, config.service) == (["192.0.2.0/24"], "off", "007")
    monkeypatch.setenv("THROTTLEWATCH_LIMITS__PROFILE", "lockdown")
    assert str(load_config(file(PROFILES)).policies["public-api"].limit) == "1/300s"


@pytest.mark.parametrize("name", ["POLICIES__PUBLIC_API__LIMIT", "POLICIES__PUBLC__QUEUE", "MOOD", "MODE__X"])
def test_a_bad_override_is_blamed_on_its_variable(file, name):
    with pytest.raises(ConfigError, match=f"^THROTTLEWATCH_LIMITS__{name}: "):
        load_config(file(PROFILES), {f"THROTTLEWATCH_LIMITS__{name}": "0"})


def test_an_edit_takes_effect_with_counters_kept_and_a_bad_one_does_not(file, clock, caplog):
    with Limiter.from_file(file(PROFILES), clock=clock) as limiter:
        assert limiter.hit("public-api", "k")
        file(PROFILES + "profile: lockdown\nservice: renamed\n")
        wait_for(lambda: limiter.config.profile == "lockdown")
        assert limiter.hit("public-api", "k").retry_after == 300
        assert limiter.config.service == "app"
        assert "a change to service takes effect at the next restart" in caplog.text

        file(PROFILES.replace("3/minute", "three"))
        wait_for(lambda: "old policies stay in force" in caplog.text)
        assert "limits.yaml:2: policies.public-api.limit" in caplog.text
        assert admitted(lambda: limiter.hit("public-api", "other"), 3) == 1

        file(PROFILES)
        limiter.reload()
        assert admitted(lambda: limiter.hit("public-api", "k"), 3) == 2


def test_the_published_schema_is_current_and_accepts_the_examples():
    published = json.loads((ROOT / "docs/schemas/limits.schema.json").read_text())
    assert published == json_schema(), "write json.dumps(config.json_schema(), indent=2) to the file"
    for example in (ROOT / "examples").glob("*.yaml"):
        jsonschema.validate(read_yaml(example).data, published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"policies": {"p": {"limit": "1/s", "brust": 2}}}, published)


def test_the_limiter_runs_with_no_optional_package(tmp_path):
    script = """
import sys
absent = "apprise apscheduler chdb clickhouse_connect django fastapi filelock flask httpx jinja2 plotly redis starlette"
sys.modules.update(dict.fromkeys([*absent.split(), "uvicorn", "werkzeug", "prometheus_client"]))
from tests.support.limiter import call, echo
from throttlewatch.limiter import ConfigError, Limiter, RateLimitMiddleware
app = RateLimitMiddleware(echo, Limiter({"events": sys.argv[1], "policies": {"p": {"limit": "1/day"}}}))
print(call(app).status, call(app).status)
try:
    Limiter({"store": "redis://127.0.0.1", "policies": {}})
except ConfigError as error:
    print(error)
"""
    events = tmp_path / "events.jsonl"
    run = subprocess.run([sys.executable, "-c", script, events], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.startswith("200 429\nstore: Redis needs the `redis` extra"), run.stderr
    assert events.read_text().count('"type":"rejection"') == 1
