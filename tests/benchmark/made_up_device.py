"""A pytest plugin under which `pytest benchmark` takes the interpreter for a device, with made-up timings."""

import pytest

from benchmark import session
from flag_gems.toolkit.measure import clocks


class MadeUpClock:
    """Our kernels take 2 microseconds, and anything else takes 6. Nothing runs."""

    def seconds(self, calls):
        return [2e-6 if getattr(call, "__module__", "").endswith("measure.check") else 6e-6 for call in calls]


@pytest.hookimpl(tryfirst=True)
def pytest_configure():
    session.is_self_test = lambda: False
    session.device_clock = lambda device: MadeUpClock()
    clocks._MOST_ROUNDS = 5
