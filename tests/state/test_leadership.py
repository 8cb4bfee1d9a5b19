"""One scheduler leads, and a deposed one can write nothing."""

import pytest

from throttlewatch.state.database import PostgresState
from throttlewatch.state.leadership import LeadershipLost, election
from throttlewatch.state.tables import leases


def test_one_leads_until_it_resigns(state):
    first, second, onlooker = (election(state) for _ in range(3))
    assert not onlooker.has_scheduler()
    term = first.campaign()
    assert (first.campaign(), second.campaign(), onlooker.has_scheduler()) == (term, None, True)
    first.resign()
    assert (term.is_current, onlooker.has_scheduler()) == (False, state.shared)
    assert second.campaign().is_current
    assert not first.campaign()
    second.resign()


def test_a_leader_whose_lease_ran_out_is_fenced_off_even_once_it_leads_again(postgres_url):
    with PostgresState(postgres_url) as state:
        paused, standby = election(state), election(state)
        old = paused.campaign()
        with state.writing() as db:
            leases.renew(db, "scheduler", old.token, 0)
        assert standby.campaign()
        assert not paused.campaign()
        standby.resign()
        with paused.campaign().writing():
            pass
        with pytest.raises(LeadershipLost), old.writing():
            pytest.fail("a deposed leader wrote")
