"""Recipes: the config files of axolotl, LLaMA-Factory and TRL, and the commands that run them, read as workloads."""
