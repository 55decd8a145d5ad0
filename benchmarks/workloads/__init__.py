"""`harness.load_workloads` imports every module of this package, and each defines workloads."""
