"""Reduces one process's trace to its summary."""
