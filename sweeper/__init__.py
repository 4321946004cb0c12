"""Hyperparameter sweeps for PyTorch, with a fresh process for every trial."""
