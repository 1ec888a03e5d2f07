"""Messages for people, with other people's text kept as text."""

import contextlib
import sys


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive the terminal. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    # A full disk or a closed pipe under the log must not end a job.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"torchx-prof: {printable(message)}\n")
        sys.stderr.flush()
