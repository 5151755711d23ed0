"""What runs beside HTCondor on the machine that keeps the queue."""
