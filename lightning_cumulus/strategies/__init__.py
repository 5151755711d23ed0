"""The strategies, and where their ranks come from."""
