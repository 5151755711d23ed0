"""This process: its signals, its rank, and the background processes that it starts."""
