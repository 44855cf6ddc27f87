"""Planning, scheduling and execution of studies."""
