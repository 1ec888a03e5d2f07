"""A job's steps as a graph of work and communication, which can be changed and run again."""
