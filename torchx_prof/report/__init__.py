"""Reports: loading a job's traces and summaries, and rendering them."""
