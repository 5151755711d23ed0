"""A run and its attempts, in a job or outside one."""
