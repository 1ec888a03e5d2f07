"""What the agent puts into Python and torch: hooks on imports, signals, exits and other profilers."""
