"""The Python interface to stored results: DataFrames and trained models."""
