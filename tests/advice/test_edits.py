"""Every edit that Tuning offers, made to the text of every policy file in the manual and the examples."""

import re
from dataclasses import replace
from random import Random

import pytest
import yaml

from tests.advice.test_recommend import A_WEEK, keys_of
from tests.support.services import ROOT
from throttlewatch.advice.report import add_edit, against_today
from throttlewatch.analytics.queries.demand.reports import ReportedPolicy
from throttlewatch.config.yaml_file import parse_yaml
from throttlewatch.limiter import LimiterConfig
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.paths import EndpointNames
from throttlewatch.limiter.policies.values import merged
from throttlewatch.limiter.reporting.versions import policy_report

AWKWARD = """\
mode: log_only
networks: {office: 192.0.2.0/24}
policies:
    "no": {limit: 30/minute, burst: 30, algorithm: token_bucket}
    "a: b #c":
        match: {regex: '/a,b/{1}: [#"]', query: "on"}
        limit: 100/hour  # Why.
        costs: {/export: 90}
    office: {algorithm: token_bucket, limit: 6/second, burst: 20, networks: {office: 60/second}}
    sold: {algorithm: token_bucket, limit: 4/second, burst: 10, plans: {"2024": 7/second, Top: unlimited}}
    even: {algorithm: token_bucket, limit: 4/second, plans: {pro: 40/minute}}
    slots: {algorithm: concurrency, limit: 2, plans: {pro: 5}}
"""


def policy_files():
    pages = [path.read_text("utf-8") for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
    texts = [text for page in pages for text in re.findall(r"^```yaml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)]
    texts += [path.read_text("utf-8") for path in sorted((ROOT / "examples").glob("*.yaml"))]
    texts = [text for text in texts if re.search(r"^policies:\s*\n", text, re.MULTILINE)]
    on_trial = [f"mode: log_only\n{text}" for text in texts if not re.search("^mode:", text, re.MULTILINE)]
    return [*texts, *on_trial, AWKWARD]


def load(text):
    return LimiterConfig.model_validate(parse_yaml(text, "limits.yaml").data)


def ready(config):
    return Policies(config, OverrideIndex(), EndpointNames())


def as_reported(config):
    keys = yaml.safe_load(policy_report(config, "web", 0, 0).config)
    return ready(LimiterConfig.model_validate(keys).model_copy(update={"profile": config.profile}))


def pasted(text, policy, new):
    """With `new` in place of all from the policy's name to its last value."""
    [policies] = (value for key, value in yaml.compose(text).value if key.value == "policies")
    [(name, last)] = (pair for pair in policies.value if pair[0].value == policy)
    while isinstance(last, yaml.MappingNode) and not last.flow_style:
        last = last.value[-1][1]
    return text[: name.start_mark.index] + new.strip() + text[last.end_mark.index :]


def edited(text, config, advice):
    """Each way to follow the advice."""
    policy = advice.terms.policy
    if config.profile:
        keys = yaml.safe_load("\n".join(line[1:] for line in advice.diff.splitlines()[1:]))
        assert f"profiles.{config.profile}.policies.{policy}:" in advice.diff
        data = merged(parse_yaml(text, "").data, {"profiles": {config.profile: {"policies": {policy: keys}}}})
        return [LimiterConfig.model_validate(data)]
    forms = [advice.one_line] if text is AWKWARD else [advice.one_line, advice.replacement]
    return [load(pasted(text, policy, form)) for form in forms]


def rates(policy):
    by_network = {f"network {rate.variant}": rate for _, rate in policy.by_network}
    return {name: rate.terms for name, rate in {"": policy.rate, **policy.by_plan, **by_network}.items()}


def test_each_edit_is_valid_does_what_its_headline_says_and_changes_nothing_else():
    random, count = Random(0), 0
    coverage = replace(A_WEEK, span_seconds=70 * 86_400)
    for text in [*policy_files(), *[AWKWARD] * 3]:
        config = load(text)
        file = as_reported(config)
        for name, policy in file.by_name.items():
            plans = []
            for rate in policy.rate, *policy.by_plan.values():
                peak = max(1, round((rate.terms["burst"] or 50) * random.choice([0.01, 0.3, 0.7, 1.3, 9])))
                terms = ReportedPolicy("app", name, **rate.terms)
                plans.append(against_today(terms, coverage, keys_of([peak] * 20), file))
            add_edit(plans, file)
            if not (advised := [advice for advice in plans if advice.changes]):
                continue
            wanted, changes = rates(policy), {}
            for advice in plans:
                changes = merged(changes, advice.changes)
            for after in edited(text, config, advised[0]):
                count += 1
                others = {"policies": {name: set(changes)}, "profiles": True}
                assert after.model_dump(exclude=others) == config.model_dump(exclude=others)
                assert bool(config.profile) or after.profiles == config.profiles
                held = rates(ready(after).by_name[name])
                for advice in plans:
                    if advice.verdict != "fits":
                        terms = ReportedPolicy("app", name, **held[advice.terms.plan])
                        assert terms.allowance == advice.recommended >= 2 * advice.ordinary_peak
                        assert against_today(terms, coverage, [], ready(after)).unit == advice.recommended_unit
                        wanted[advice.terms.plan] = held[advice.terms.plan]
                assert held == {plan: terms | {"enforced": True} for plan, terms in wanted.items()}
    assert count > 100


def advice_on(peaks, reported_limit=30, **keys):
    file = as_reported(LimiterConfig(**keys))
    terms = ReportedPolicy("app", "api", "sliding_window", reported_limit, 60, reported_limit, "auto", False)
    plans = [against_today(replace(terms, plan=plan), *its, file) for plan, its in peaks.items()]
    add_edit(plans, file)
    return plans


def test_the_edit_is_the_whole_policy_as_it_is_now():
    policies = {"api": {"limit": "40/minute", "match": {"path": "/api"}}}
    [advice] = advice_on({"": (A_WEEK, keys_of([31] * 9))}, mode="log_only", policies=policies)
    assert advice.diff.splitlines() == [
        "@@ policies.api: replace the whole policy @@",
        "   api:",
        "     match: {path: /api}",
        "-    limit: 40/minute",
        "+    limit: 80/minute",
        "+    mode: enforce",
    ]


@pytest.mark.parametrize(
    "policies", [{}, {"api": {"limit": "30/hour"}}, {"api": {"limit": "30/minute", "mode": "off"}}]
)
def test_a_policy_that_has_changed_since_gets_no_edit(policies):
    [advice] = advice_on({"": (A_WEEK, keys_of([31] * 9))}, policies=policies)
    assert (advice.changes, advice.diff, "changed or removed" in advice.notes[0]) == ({}, "", True)


def test_a_policy_is_not_enforced_on_a_plan_that_it_would_hurt_unseen():
    policies = {"api": {"limit": "30/minute", "plans": {"pro": "60/minute"}}}
    peaks = {"": (A_WEEK, keys_of([5] * 9)), "pro": (replace(A_WEEK, requests=70), keys_of([70]))}
    assert [advice.changes for advice in advice_on(peaks, mode="log_only", policies=policies)] == [{}, {}]
