"""Whatever a rules file or a rule-test file holds, it loads or is refused with its place."""

import copy
import json
import random

import pytest

from tests.support.services import ROOT
from throttlewatch.alerts.rules.kinds.count import CountRule
from throttlewatch.alerts.rules.kinds.ratio import RatioRule
from throttlewatch.alerts.rules.kinds.sql import SqlRule
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.alerts.testing.timeline_file import load_timelines
from throttlewatch.config.yaml_file import ConfigError, read_yaml

EXAMPLES = ROOT / "examples" / "alerts"
KEYS = [*CountRule.model_fields, *RatioRule.model_fields, *SqlRule.model_fields, "extends", "rules", "fields", "at"]
VALUES = [
    *(None, True, 0, -1, 10**29, 0.5, "", " ", "nan", "inf", "1e999", "9" * 400, "²", "\0", "\ud800", "{n}", "."),
    *("400d", "0s", "1ms", "never", "100%", ".%", "1/0", "0/0 x0", "http://[", "~nobody", "count", "health", "sql"),
    *("client-throttles", "source-silent", "lockdown", "client", "status", [], [[]], [None], {}, {"a": {}}, {"ip": 1}),
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


def damaged(dice, data):
    data = copy.deepcopy(data)
    for _ in range(dice.randint(1, 2)):
        place = dice.choice([one for one in containers(data) if one])
        keys = [*place, dice.choice(KEYS)] if isinstance(place, dict) else range(len(place))
        place[dice.choice(keys)] = copy.deepcopy(dice.choice(VALUES))
    return data


@pytest.mark.parametrize(("name", "load"), [("rules.yaml", load_rules), ("rules-test.yaml", load_timelines)])
@pytest.mark.parametrize("rounds", [60, pytest.param(300, marks=pytest.mark.long)])
def test_a_damaged_file_loads_or_is_named(tmp_path, name, load, rounds):
    (tmp_path / "rules.yaml").write_bytes((EXAMPLES / "rules.yaml").read_bytes())
    dice, data, file, outcomes = random.Random(5), read_yaml(EXAMPLES / name).data, tmp_path / "damaged.yaml", []
    for _ in range(rounds):
        file.write_text(json.dumps(damaged(dice, data)))
        try:
            load(file)
            outcomes.append("loaded")
        except ConfigError as error:
            outcomes.append("named" if str(error).startswith(str(tmp_path)) else str(error))
    assert set(outcomes) == {"loaded", "named"}
