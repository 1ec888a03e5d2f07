"""Who holds up a job, in which steps, and where in the program."""
