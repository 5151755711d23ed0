"""One address and one key in front of the jobs that serve HTTP."""
