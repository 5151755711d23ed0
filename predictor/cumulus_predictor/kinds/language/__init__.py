"""Models that transformers builds: language models, and the vision and audio ones that share their blocks."""
