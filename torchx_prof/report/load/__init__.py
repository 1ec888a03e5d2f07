"""From a run folder or trace files to a report."""
