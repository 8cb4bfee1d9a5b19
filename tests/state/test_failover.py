"""The short form of `python -m benchmarks.failover`."""

import pytest

from benchmarks import failover


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_leader_that_is_killed_paused_or_cut_off_loses_no_alert_and_repeats_none_under_a_new_key(tmp_path):
    audit = failover.run(tmp_path, faults=len(failover.FAULTS), seed=1)

    assert audit.problems == []
    assert audit.faults.keys() == set(failover.FAULTS)
    assert audit.breaches > 20
