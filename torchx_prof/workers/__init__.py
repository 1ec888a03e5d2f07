"""The node's child processes. Unlike the supervisor, they may use packages beyond the standard library."""
