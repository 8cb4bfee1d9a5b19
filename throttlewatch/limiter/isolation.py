"""Keeps an application's limiter away from its real server and Redis while the application's tests run."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from throttlewatch.limiter.policies.environment import PREFIX
from throttlewatch.limiter.policies.schema import LimiterConfig

RUN_VARIABLE = "THROTTLEWATCH_PYTEST_RUN"
"""The plugin sets it to when the run began. Servers that tests start inherit it."""

on_new_runtime: list[Callable[[Any], None]] = []
"""How the plugin's fixture hears of a limiter that is made during its test."""

_TEST_CODE = re.compile(r"/(tests?/|test_[^/]*\.py$|[^/]*_test\.py$|conftest\.py$)")


def isolated(config: LimiterConfig, origin: Path) -> LimiterConfig:
    """What a test has chosen itself stays: a file that it wrote, its own dict, or a variable that it set."""
    began, is_applications = os.environ.get(RUN_VARIABLE), False
    with suppress(OSError, ValueError):
        is_test_code = origin.suffix == ".py" and _TEST_CODE.search(origin.absolute().as_posix())
        is_applications = bool(began) and origin.stat().st_mtime < float(began or 0) and not is_test_code
    if not is_applications:
        return config
    changes = {"events": None, "overrides": None, "store": "memory" if config.store == "memory" else "host"}
    if "PYTEST_CURRENT_TEST" in os.environ:
        changes = {key: value for key, value in changes.items() if PREFIX + key.upper() not in os.environ}
    return config.model_copy(update=changes)
