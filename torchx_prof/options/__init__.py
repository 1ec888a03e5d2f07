"""The profile options: their values, their sources, and the `Profile` that holds them."""
