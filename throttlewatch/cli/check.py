"""`throttlewatch check`"""

from pathlib import Path

import click


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(files: tuple[Path, ...]) -> None:
    """Validate policy, settings or rules files, with the environment's overrides. The keys tell which kind each is."""
    from throttlewatch.cli.output import printable

    for path in files:
        first, *details = _describe(path)
        click.echo("\n  ".join(map(printable, [f"{path}: {first}", *details])))


def _describe(path: Path) -> list[str]:
    from throttlewatch.alerts.rules import load_rules
    from throttlewatch.cli.settings import Settings, load_settings
    from throttlewatch.limiter.config import LimiterConfig, load_config
    from throttlewatch.limiter.yaml_file import ConfigError, read_yaml

    data = read_yaml(path).data
    if not data:
        raise ConfigError(f"{path}: the file is empty")
    if data.keys() == {"rules"} and not isinstance(data["rules"], str):
        return ["a valid rules file", *(f"{rule.name}: {rule.condition}" for rule in load_rules(path))]
    if len(data.keys() & Settings.model_fields) > len(data.keys() & LimiterConfig.model_fields):
        settings = load_settings(path)
        load_rules(settings.rules)
        return ["a valid settings file", *(f"receiver {name}" for name in settings.receivers)]
    config = load_config(path)
    return [
        f"a valid policy file for {config.service}",
        *(
            f"{name}: {policy.limit} by {'+'.join(policy.key)}, {policy.algorithm}, {policy.mode or config.mode}"
            for name, policy in config.policies.items()
        ),
    ]
