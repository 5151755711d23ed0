"""A user's own model, which only the trace can size."""
