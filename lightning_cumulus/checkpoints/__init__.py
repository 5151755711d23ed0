"""Writing and reading Lightning checkpoints."""
