"""The `Idea` interface, and the loading of an idea's source files."""
