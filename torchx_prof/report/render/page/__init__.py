"""What the page shows. The JSON has everything, and the page keeps what is unusual of it."""
