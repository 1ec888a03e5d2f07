"""Ranges and tensor statistics for the model's layers."""
