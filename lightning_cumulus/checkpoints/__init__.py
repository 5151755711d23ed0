"""Lightning's own way to save and load checkpoints, and using one outside its fit."""
