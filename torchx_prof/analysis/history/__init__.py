"""What the step log says of the whole run, with or without a window."""
