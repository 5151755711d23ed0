"""What the formula and the trace share: a timeline of allocations, and what a GPU makes of it."""
