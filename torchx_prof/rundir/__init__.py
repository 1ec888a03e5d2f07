"""The run folder's format. Launching and analysis meet only here."""
