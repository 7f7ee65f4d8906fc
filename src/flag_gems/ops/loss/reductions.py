"""ATen's values for a loss's `reduction` argument."""

NONE, MEAN, SUM = range(3)
REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}
