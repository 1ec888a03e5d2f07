"""The summary that a node stores for each trace."""
