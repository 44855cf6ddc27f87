"""Tuning, looks and stopping rules. The package is pure: it uses no store, clock or thread."""
