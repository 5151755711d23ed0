"""The `Trainer` of transformers, and so those of TRL. It writes and loads its own format, which we commit."""
