"""The scripts that the chaos benchmark submits. Each takes a seed, and leaves a digest of its work in result.txt."""
