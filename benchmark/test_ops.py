from benchmark.op_timing import time_op


def test_op(bench, workload, keep):
    keep(*time_op(bench, workload))
