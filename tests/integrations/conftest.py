import pytest

from flag_gems.integrations import swaps


@pytest.fixture(autouse=True)
def _no_swap_outlives_its_test():
    yield
    for swap in swaps._swaps.values():
        swap.pinned = False
    swaps.remove_unwanted()
