"""The zip of our code that travels with a run."""

import subprocess
import sys

from torchx_prof.host.runtime import write_zip

COUNT_COMPILED = """if True:
    import importlib, sys
    sys.path.insert(0, sys.argv[1])
    compiled = []
    sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[1])))
    modules = [importlib.import_module("torchx_prof." + name) for name in sys.argv[2:]]
    assert all(module.__spec__.origin.startswith(sys.argv[1]) for module in modules)
    print([name for name in compiled if name.startswith(sys.argv[1])])
"""


def test_a_nodes_processes_compile_nothing_from_the_zip(tmp_path):
    write_zip(archive := tmp_path / "runtime.zip")
    modules = ["node.supervisor", "agent.agent", "workers.reduce", "report.api", "launch.call"]
    command = [sys.executable, "-c", COUNT_COMPILED, archive, *modules]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"
