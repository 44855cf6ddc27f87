"""Baseline models, built from standard PyTorch modules."""
