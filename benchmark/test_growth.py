from benchmark.op_timing import time_op
from benchmark.run_file import OURS
from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.shapes_file import Workload


def test_ten_times_the_length_takes_no_more_than_ten_times_the_memory(bench, growing_op, bench_dtype, keep):
    length, width = (8, 64) if bench.interpreted else (4096, 4096)
    at_length = BASELINES[growing_op.name].at_length
    (short, _), (long, samples) = (
        time_op(bench, Workload(growing_op, at_length(bench_dtype, tokens, width)), "growth")
        for tokens in (length, 10 * length)
    )
    keep(short, None)
    keep(long, samples)
    if long.peak_bytes:
        assert long.peak_bytes[OURS] <= 11 * short.peak_bytes[OURS]  # The allocator rounds blocks up.
