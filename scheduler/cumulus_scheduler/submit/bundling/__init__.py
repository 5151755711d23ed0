"""Finding the files that a script needs, and taking a snapshot of them."""
