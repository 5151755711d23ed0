"""Text from and for people: the files that they write, and what commands print. No job imports this."""
