"""Readers for user-provided tables of scores to compare and of training examples."""
