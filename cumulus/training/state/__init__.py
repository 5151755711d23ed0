"""What a model and a script's objects hold beyond their state dicts."""
