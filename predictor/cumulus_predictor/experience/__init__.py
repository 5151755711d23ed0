"""What an estimate takes from the history at once, without waiting for a refit."""
