"""MLflow, kept off the training path: a run appends events to its own folder, and another process ships them."""
