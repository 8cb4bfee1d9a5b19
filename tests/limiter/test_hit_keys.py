"""The memory of what the keys given to `hit` stand for."""

from throttlewatch.limiter import Limiter


def test_more_keys_than_are_remembered_are_read_alike_and_new_ones_get_their_turn():
    policies = {"p": {"key": "user", "algorithm": "fixed_window", "limit": "2/hour"}}
    with Limiter({"store": "memory", "max_keys": 1600, "policies": policies}, clock=lambda: 0) as limiter:
        remembered = limiter.engine.policies.hit_keys["p"]
        for spelling, allowed in (("user", True), ("User", True), (" USER", False)):
            assert {limiter.hit("p", f"{spelling}-{number}").allowed for number in range(300)} == {allowed}
            assert len(remembered) == 100

        for _ in range(2000):
            limiter.hit("p", "newcomer")
        assert list(remembered) == ["newcomer"]
