"""The agent's own marks in a window: phases, source lines and gloo's calls."""
