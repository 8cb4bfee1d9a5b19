"""Reads a policy file for the gate, and refuses one that asks for more than a proxy tells it."""

from collections.abc import Iterator
from pathlib import Path

from throttlewatch.config.yaml_file import read_yaml
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig, load_config
from throttlewatch.limiter.policies.values import merged

_ANY_CASE = {"ignore_path_case": True}
_BY_JSON = "set `manual: true` and call it as JSON, or run with --api-only"


def load_for_calls(path: str | Path) -> LimiterConfig:
    """The gate cannot know how the service routes, and Express and ASP.NET take `/LOGIN` for `/login`."""
    config = load_config(path)
    return config if "ignore_path_case" in config.model_fields_set else config.model_copy(update=_ANY_CASE)


def load_for_proxies(path: str | Path) -> LimiterConfig:
    """Every profile is checked, so that none fails on the day it is needed."""
    config = load_for_calls(path)
    if problems := dict(problem for each in with_profiles(config) for problem in _problems(each)):
        file = read_yaml(path)
        raise ConfigError("\n".join(f"{file.place(keys)}: {cause}" for keys, cause in problems.items()))
    return config


def with_profiles(config: LimiterConfig) -> list[LimiterConfig]:
    plain = config.model_dump(exclude={"profile", "profiles"}, exclude_unset=True)
    return [config, *(LimiterConfig.model_validate(merged(plain, changes)) for changes in config.profiles.values())]


def _problems(config: LimiterConfig) -> Iterator[tuple[tuple[str, ...], str]]:
    for name, policy in config.policies.items():
        if policy.manual or (policy.mode or config.mode) == "off":
            continue
        for key, is_used, loss in (
            ("algorithm", policy.algorithm == "concurrency", "no slot would be freed"),
            ("count", policy.count == "failures", "no success would be refunded"),
            ("unit", policy.unit, "no cost would be settled"),
        ):
            if is_used:
                yield ("policies", name, key), f"a proxy never reports the response, so {loss}; {_BY_JSON}"
        if policy.max_body is not None:
            yield (
                ("policies", name, "max_body"),
                "a proxy does not send the body; use the proxy's own limit on its size",
            )
        if "client" in policy.key and "form" in config.identity.client_from:
            yield ("identity", "client_from"), f"a proxy does not send the body, so `{name}` cannot read a form"
