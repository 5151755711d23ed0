"""What was measured on a GPU, and the history that keeps it."""
