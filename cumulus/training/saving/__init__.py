"""Writing and reading checkpoints, whole or in shards, while training goes on."""
