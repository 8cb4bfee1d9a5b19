"""Rules files and the alert settings."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from throttlewatch.alerts.rules.loading import load_rules, rule_from_json
from throttlewatch.config.durations import format_duration, parse_duration
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.limiter.policies.values import parse_seconds
from throttlewatch.server.settings import load_settings
from throttlewatch.times import DAY_MS, MINUTE_MS


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "file.yaml").write_text(text, newline="")
        return (tmp_path / "file.yaml").relative_to(tmp_path)

    return write


def test_a_file_changes_shipped_rules_and_extends_them(file):
    text = """rules:
      sustained-429-rate: {exclude: {policy: token}, window: 3 minutes}
      token: {extends: sustained-429-rate, where: {policy: token}, above: 0.5 %, severity: Info}
      account-attack: {enabled: false}
      overloaded: {kind: Count, where: {status: [503]}, group_by: service, above: 10, window: 1h30m}
    """
    rules = {rule.name: rule for rule in load_rules(file("\ufeff" + text.replace("\n", "\r\n")))}
    shipped, token = rules["sustained-429-rate"], rules["token"]
    assert (shipped.above, shipped.window, shipped.exclude) == (Fraction(1, 4), 3 * MINUTE_MS, {"policy": ["token"]})
    assert (token.above, token.window, token.exclude, token.severity) == (Fraction(1, 200), 3 * MINUTE_MS, {}, "info")
    assert (rules["overloaded"].where, rules["overloaded"].group_by) == ({"status": ["503"]}, ["service"])
    assert "account-attack" not in rules


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            "client-throtles:\n    above: 5",
            "2: rules.client-throtles.kind: expected count, quota, ratio, sql, surge or takeover",
        ),
        ("client-throttles:\n    abov: 5", "3: rules.client-throttles.abov: unknown key"),
        ("client-throttles:\n    window: 60", "3: rules.client-throttles.window: expected a length of time with its"),
        ("client-throttles:\n    above: 5%", "3: rules.client-throttles.above: "),
        ("client-throttles:\n    above: true", "3: rules.client-throttles.above: "),
        (
            "client-throttles:\n    where: {clint: a}",
            "3: rules.client-throttles.where.clint: Input should be 'service'",
        ),
        ("client-throttles:\n    where: {client: []}", "3: rules.client-throttles.where.client: "),
        ("client-throttles:\n    exclude: {ip: 10.0.0.0/8}", "3: rules.client-throttles.exclude: an ip is one address"),
        ("client-throttles:\n    where: {status: 4xx}", "3: rules.client-throttles.where: a status is a number"),
        ("client-throttles:\n    runbook: javascript:x", "3: rules.client-throttles.runbook: expected a URL"),
        ("client-throttles:\n    unless: address-throttles", "3: rules.client-throttles.unless: expected the name"),
        ("sustained-429-rate:\n    above: 25", "3: rules.sustained-429-rate.above: expected a share below 100%"),
        ("sustained-429-rate:\n    window: 90s", "3: rules.sustained-429-rate.window: a ratio is taken by the minute"),
        ("sustained-429-rate:\n    group_by: client", "3: rules.sustained-429-rate.group_by.0: Input should be"),
        ("mine:\n    kind: count\n    above: 1", "2: rules.mine.window: this key is required"),
        ("mine:\n    extends: mine", "3: rules.mine.extends: expected the name of another rule"),
        ("mine:\n    extends: source-silent", "2: rules.mine: health rules can be changed, but not added"),
        ("mine:\n    sql: SELECT 1\n    window: 10s", "2: rules.mine: `every` is longer than `window`"),
        ("client-throttles:\n    where: {country: Norway}", "3: rules.client-throttles.where: a country is its two"),
        ("client-throttles:\n    where: {asn: hoster}", "3: rules.client-throttles.where: an asn is a number"),
        ("credential-stuffing:\n    of: successes", "2: rules.credential-stuffing: `forgive` would leave no success"),
        ("rejection-surge:\n    window: 90s", "2: rules.rejection-surge: a surge is judged by the minute"),
        ("rejection-surge:\n    history: 2d", "2: rules.rejection-surge: `min_history` is longer than `history`"),
        ("login-after-attack:\n    after: stuffing", "3: rules.login-after-attack.after: expected names of count"),
        ("my rule: {}", "2: rules.my rule"),
        ("- mine", "1: rules: "),
    ],
)
def test_a_mistake_is_named_with_its_line(file, rule, message):
    with pytest.raises(ConfigError) as caught:
        load_rules(file(f"rules:\n  {rule}\n"))
    assert str(caught.value).startswith(f"file.yaml:{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("receivers: {soc: {}}", "receivers.soc: give exactly one of"),
        ("receivers: {soc: {webhook: 'soc.example/s3cret'}}", "receivers.soc.webhook: expected a URL"),
        ("receivers: {soc: {webhook: 'http://ann:s3cret/x'}}", "receivers.soc.webhook: expected a URL"),
        ("receivers: {soc: {syslog: 'siem.example:514'}}", "receivers.soc.syslog: expected udp://"),
        ("receivers: {soc: {apprise: 'slack://s3cret', secret: s3cret}}", "only a webhook is signed"),
        ('receivers: {soc: {webhook: "http://a", headers: {X: "s3cret\\n"}}}', "the value of X must be one line"),
        ("routes: [{to: soc}]", "routes: no receiver is named soc"),
        ("routes: [{match: {severity: page}, to: []}]", "severity is one of info, warning, critical"),
        ("remind_every: 4", "remind_every: expected a length of time"),
    ],
)
def test_a_mistake_in_the_settings_is_named_without_its_secret(file, text, message):
    with pytest.raises(ConfigError, match=f"^file.yaml:1: .*{message}") as caught:
        load_settings(file(text))
    assert "s3cret" not in str(caught.value)


def test_a_secret_can_come_from_the_environment(file, monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_RECEIVERS__SOC__SECRET", "12345")
    receiver = load_settings(file("receivers: {soc: {webhook: 'https://soc.example'}}")).receivers["soc"]
    assert (receiver.webhook.get_secret_value(), receiver.secret.get_secret_value()) == ("https://soc.example", "12345")


@given(st.integers(0, 400 * DAY_MS))
def test_a_duration_reads_back(length):
    assert parse_duration(format_duration(length)) == length


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5 hours", "01:30:00", "5400000ms"])
def test_a_duration_is_written_as_in_a_policy_file(text):
    assert parse_duration(text) == parse_seconds(text) * 1000 == 90 * MINUTE_MS


@pytest.mark.parametrize(
    "text",
    [
        "credential-stuffing: {enabled: false}",
        "credential-stuffing: {unless: client-throttles, group_by: [service, key], where: {status: 423}}",
        "password-spray: {sql: SELECT 1 AS value, window: 1h}",
        "rejection-surge: {kind: count, above: 5000, window: 5m}",
        "login-after-attack: {extends: account-attack, above: 3}",
    ],
)
def test_a_file_that_knows_nothing_of_the_attack_rules_still_loads_in_order(file, text):
    rules = load_rules(file(f"rules:\n  {text}"))
    names = [rule.name for rule in rules]
    assert all(names.index(name) < names.index(rule.name) for rule in rules for name in rule.needs if name in names)
    assert [rule_from_json(rule.model_dump_json()) for rule in rules] == rules


def test_a_rule_of_one_s_own_takes_nothing_from_a_shipped_surge_of_the_same_name(file):
    text = "rules: {rejection-surge: {kind: count, above: 5000, window: 5m}}"
    [rule] = (rule for rule in load_rules(file(text)) if rule.name == "rejection-surge")
    assert (rule.kind, rule.group_by, rule.unless, rule.description) == ("count", [], None, "")


def test_locations_and_labels_match_however_they_are_typed(file):
    text = "rules: {mine: {extends: client-throttles, where: {country: [NO, de], asn: [as7, 8], labels.plan: Pro}}}"
    [rule] = (rule for rule in load_rules(file(text)) if rule.name == "mine")
    assert rule.where == {"country": ["NO", "DE"], "asn": ["7", "8"], "label_plan": ["Pro"]}


def test_filters_match_however_they_are_typed(file):
    text = "rules: {mine: {extends: client-throttles, where: {method: post, ip: '2001:DB8:0::1', client: 007}}}"
    [rule] = (rule for rule in load_rules(file(text)) if rule.name == "mine")
    assert rule.where == {"method": ["POST"], "ip": ["2001:db8::1"], "client": ["007"]}
