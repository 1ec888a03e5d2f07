"""Python imports a top-level copy of this file at start-up. Any Python may meet it, so the syntax is old."""

import os
import sys


def _arm_agent(home):
    # type: (str) -> None
    try:
        import torchx_prof

        # `home` holds only a link to the package, and lies in scratch, which a site may wipe.
        torchx_prof.__path__[:] = map(os.path.realpath, torchx_prof.__path__)
        torchx_prof.__file__ = os.path.join(torchx_prof.__path__[0], "__init__.py")
        from torchx_prof.agent.startup import arm

        arm(home)
    except Exception as error:
        sys.stderr.write("torchx-prof: the agent cannot start, so nothing is profiled: " + repr(error) + "\n")


def _run_hidden_sitecustomize(home):
    # type: (str) -> None
    """Import the sitecustomize that Python would have found without this one."""
    ours = sys.modules.pop("sitecustomize")
    entries = [(i, entry) for i, entry in enumerate(sys.path) if os.path.abspath(entry) == home]
    for index, _ in reversed(entries):
        del sys.path[index]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if not str(error).rstrip("'").endswith("sitecustomize"):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        for index, entry in entries:
            sys.path.insert(index, entry)


if __name__ == "sitecustomize":
    # Python 2 empties a module that nothing refers to.
    _this_module = sys.modules[__name__]
    _home = os.path.dirname(os.path.abspath(__file__))
    if os.environ.get("_TORCHX_PROF_AGENT") and sys.version_info >= (3, 10):
        _arm_agent(_home)
    _run_hidden_sitecustomize(_home)
