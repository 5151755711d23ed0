"""A GPU that holds memory and computes next to nothing, under an unchanged CUDA build of PyTorch.

This package runs in the user's own Python, which need not have Cumulus: `startup/sitecustomize.py` loads it under
another name. So it imports only the standard library, torch and, by relative names, itself.
"""
