"""Models and GPUs by name, offline where possible."""
