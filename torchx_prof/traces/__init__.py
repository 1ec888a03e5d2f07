"""Readers: nsys and Kineto files into one in-memory model."""
