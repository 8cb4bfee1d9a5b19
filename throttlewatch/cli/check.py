"""`throttlewatch check`"""

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from throttlewatch.text import counted, printable

if TYPE_CHECKING:
    from throttlewatch.alerts.rules.rule import Rule
    from throttlewatch.server.settings import Settings


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(files: tuple[Path, ...]) -> None:
    """Validate policy, settings, rules or rule-test files, with the environment's overrides.

    The keys tell which kind each is. Nothing is sent, and no data directory is opened.
    """
    for path in files:
        first, *details = _describe(path)
        click.echo("\n  ".join(map(printable, [f"{path}: {first}", *details])))


def _describe(path: Path) -> list[str]:
    from throttlewatch.config.yaml_file import ConfigError, read_yaml
    from throttlewatch.limiter.policies.schema import LimiterConfig
    from throttlewatch.server.settings import Settings

    file = read_yaml(path)
    data = file.data
    if not data:
        raise ConfigError(f"{path}: the file is empty")
    if "tests" in data:
        return _rule_tests(path)
    if isinstance(data.get("rules"), dict | list) or data == {"rules": None}:
        return ["a valid rules file", *(f"{rule.name}: {rule.condition}" for rule in _rules(path))]
    as_settings, as_policies = (len(data.keys() & model.model_fields) for model in (Settings, LimiterConfig))
    if not as_settings and not as_policies:
        keys = "`policies`, `rules`, `tests`, or a setting such as `receivers`"
        raise ConfigError(f"{file.place(list(data)[:1])}: unknown key; expected {keys}")
    return _settings(path) if as_settings > as_policies else _policies(path)


def _rule_tests(path: Path) -> list[str]:
    from throttlewatch.alerts.testing.timeline_file import load_timelines
    from throttlewatch.server.settings import load_settings

    _, tests = load_timelines(path, load_settings().rules)
    return [
        "a valid rule-test file; `throttlewatch alerts test` runs it",
        *(f"{name}: expects {counted(len(timeline.expect), 'alert')}" for name, timeline in tests.items()),
    ]


def _rules(path: Path | None) -> "list[Rule]":
    from throttlewatch.alerts.rules.loading import load_rules

    rules = load_rules(path)
    if any(rule.runs_user_sql for rule in rules):
        from throttlewatch.alerts.rules.drafts import check_queries
        from throttlewatch.analytics.engine.store import EventStore

        with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
            check_queries(store, rules, path)
    return rules


def _settings(path: Path) -> list[str]:
    from throttlewatch.alerts.rules.matchers import route_warnings
    from throttlewatch.server.settings import load_settings

    settings = load_settings(path)
    for warning in route_warnings(settings.routes, _rules(settings.rules)):
        click.echo(printable(f"Warning: {path}: {warning}"), err=True)
    for name, receiver in settings.receivers.items():
        if receiver.apprise:
            from throttlewatch.notify.receivers import check_receiver

            check_receiver(name, receiver)
    return ["a valid settings file", *(f"receiver {name}" for name in settings.receivers), *_reports(settings)]


def _reports(settings: "Settings") -> list[str]:
    if settings.reports:
        from throttlewatch.analytics.engine.store import EventStore
        from throttlewatch.reports.content import check_queries, check_receivers

        check_receivers(settings)
        with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
            check_queries(settings, store)
    return [f"report {name} {report.next_run(time.time())}" for name, report in settings.reports.items()]


def _policies(path: Path) -> list[str]:
    from throttlewatch.limiter.policies.schema import load_config

    config = load_config(path)
    return [
        f"a valid policy file for {config.service}",
        *(
            f"{name}: {policy.limit} by {'+'.join(policy.key)}, {policy.algorithm}, {policy.mode or config.mode}"
            for name, policy in config.policies.items()
        ),
    ]
