"""What a job runs in: its packages and its image."""
