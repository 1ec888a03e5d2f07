"""Why a job hangs, from its ranks' evidence. Standard library only, since it runs on the nodes."""
