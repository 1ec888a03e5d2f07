"""The two errors that users see. Their message is the whole story: the value, and the fix."""


class BadInput(ValueError):
    """An option, argument or file was refused. The command line exits with 2."""


class RunFailed(RuntimeError):
    """A job or a check did not succeed. The command line exits with 1."""
