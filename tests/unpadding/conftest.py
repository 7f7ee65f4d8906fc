import pytest

from flag_gems.fusion import swaps


@pytest.fixture(autouse=True)
def _no_swap_outlives_its_test():
    yield
    for swap in swaps._installed:
        swap.pinned = False
    for swap in swaps.unpinned():
        swap.remove()
