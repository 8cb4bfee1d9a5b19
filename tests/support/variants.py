import pytest


def long(*cases):
    """Cases of a parametrized test that only `make test-long` runs. A tuple holds one case's arguments."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.long) for case in cases]
