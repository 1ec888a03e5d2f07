"""The profile options: their values, their layers, and the `Profile` that holds them."""
