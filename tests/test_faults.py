"""The short form of `python -m benchmarks.faults`."""

import pytest

from benchmarks import faults


@pytest.mark.long
@pytest.mark.timeout(900)
def test_after_every_kind_of_fault_each_event_is_stored_once_or_counted_as_dropped(tmp_path):
    audit = faults.run(tmp_path, events=100_000, faults=len(faults.WEIGHTS), seed=1)

    assert audit.problems == []
    assert audit.faults.keys() == faults.WEIGHTS.keys()
    assert audit.stored + audit.dropped == audit.sent == 100_000
    assert 0 < audit.dropped < audit.stored
    assert audit.resent_and_skipped > 0
