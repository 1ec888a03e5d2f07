"""Counts the program's steps."""
