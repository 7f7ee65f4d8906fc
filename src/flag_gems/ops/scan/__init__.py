"""Running sums, and the ops that place their results by counting."""
