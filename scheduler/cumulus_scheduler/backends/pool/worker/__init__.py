"""What runs beside HTCondor on a machine that lends its GPUs."""
