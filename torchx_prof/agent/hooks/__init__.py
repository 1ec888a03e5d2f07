"""What the agent puts into Python and torch: hooks on imports, the compiler, signals and exits."""
