"""Host time as a script pays it: through ATen's dispatcher, for the calls that reach us that way."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import flag_gems
from benchmark.bench import Bench, Samples
from benchmark.run_file import OURS
from flag_gems.runtime.baseline import Call
from flag_gems.runtime.shapes_file import Workload
from flag_gems.toolkit.measure.clocks import Clock


@dataclasses.dataclass(frozen=True)
class _EnabledForOne:
    """A clock that has flag_gems enabled for one of the calls, and does not count the enabling."""

    clock: Clock
    enabled: Call

    def seconds(self, calls: Sequence[Call]) -> list[float]:
        samples = []
        for call in calls:
            with flag_gems.use_gems(policy="triton") if call is self.enabled else contextlib.nullcontext():
                call()  # Registering a kernel empties caches that the first call refills.
                samples += self.clock.seconds([call])
        return samples


def sample_host_time(
    bench: Bench, workload: Workload, calls: Mapping[str, Call], bind_stock: Callable[[], Call]
) -> Samples:
    """Ours is the stock call under `enable()` if that runs this op's kernel, and else its cached plan."""
    with flag_gems.use_gems(policy="triton"):
        scripted = bind_stock()
        before = flag_gems.stats()[workload.op.name].triton
        scripted()
        if flag_gems.stats()[workload.op.name].triton > before:
            calls = {**calls, OURS: scripted}
    return dataclasses.replace(bench, clock=_EnabledForOne(bench.clock, scripted)).sample(calls)
