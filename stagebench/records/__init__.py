"""Frozen records that are passed between modules and written to the store."""
