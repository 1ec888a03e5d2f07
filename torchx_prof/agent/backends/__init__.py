"""The profilers that the agent drives: nsys and torch.profiler."""
