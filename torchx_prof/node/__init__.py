"""What runs beside each rank. It needs only the standard library."""
