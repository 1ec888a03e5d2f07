"""A host's GPU metrics: nsys's counters, or NVML."""
