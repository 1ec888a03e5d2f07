"""What runs inside the training process. It needs only the standard library and the program's torch."""
