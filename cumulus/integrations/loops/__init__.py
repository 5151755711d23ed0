"""Hand-written training loops."""
