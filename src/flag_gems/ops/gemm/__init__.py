"""Matrix products: one main loop, two schedulers and a replaceable epilogue."""
