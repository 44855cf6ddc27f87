"""Compute the verdict, the audit and the pages of a stored study."""
