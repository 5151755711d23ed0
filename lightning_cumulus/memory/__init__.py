"""What a fit uses of its GPU, and the workload that uses it."""
