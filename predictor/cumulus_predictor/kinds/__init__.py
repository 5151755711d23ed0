"""The settings of a workload, and a folder for each kind of model with its own settings, defaults, formula and job."""
