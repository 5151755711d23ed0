"""Jobs on a Slurm cluster, as an ordinary user. The truth is Slurm and each job's folder, and there is no daemon."""
