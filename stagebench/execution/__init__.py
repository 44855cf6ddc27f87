"""Runs jobs in worker processes. The package is independent of trainings, studies and storage."""
