"""Notices that steps have stopped, and takes a rank's evidence."""
