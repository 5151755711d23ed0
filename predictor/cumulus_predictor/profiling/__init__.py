"""Measures workloads on a real GPU. It needs no more than PyTorch, Lightning and the model libraries."""
