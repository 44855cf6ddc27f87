"""Statistical routines that take arrays and return frozen records."""
