"""A job's own calls to MLflow, led into its event log and so into its run."""
