"""A rank's windows, from the agent's messages to whole files in the run folder."""
