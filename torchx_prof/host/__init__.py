"""This machine: processes, signals, scratch space and ports."""
