"""The step log: every step's length and phases, and the lines at which a long step was."""
