"""A rank's step log on its way to the run folder, and the windows that are asked for while it trains."""
