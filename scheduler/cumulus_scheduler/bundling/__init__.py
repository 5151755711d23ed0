"""What a job takes along: its code, its packages and its image."""
