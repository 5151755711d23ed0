"""The small process that owns one attempt on one node, so that a job depends on no daemon."""
