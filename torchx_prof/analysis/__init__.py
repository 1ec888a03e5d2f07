"""Pure analysis: intervals, steps, averages, stragglers and findings. No I/O."""
