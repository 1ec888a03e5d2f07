"""The private Slurm cluster, and ways to drive it as a user would."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time

from tests.needs import ROOT, unavailable

# Only a test that fails waits this long.
PATIENCE_S = int(os.environ.get("PATIENCE_S", 200))
DAEMONS = {
    "cluster.sh",
    "munged",
    "slurmctld",
    "slurmscriptd",
    "slurmd",
    "slurmdbd",
    "mariadbd",
    "slurmstepd",
    "ps",
}


class Cluster:
    def __init__(self, folder, accounting):
        self.bin = os.path.join(folder, "bin")
        self._env = {**os.environ, "CLUSTER_DIR": folder, "CLUSTER_ACCOUNTING": str(int(accounting))}

    def script(self, *words):
        command = [ROOT / "slurm" / "cluster.sh", *map(str, words)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, cwd="/")

    def inside(self, *command):
        done = self.script("exec", *command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def leftovers(self):
        """Processes of jobs that still run, in any of the nodes."""
        rows = (line.split(None, 2) for line in self.inside("ps", "-eo", "pid=,stat=,comm=").splitlines())
        return {pid: name for pid, state, name in rows if name not in DAEMONS and state[0] != "Z"}

    def clear(self):
        if jobs := self.inside("squeue", "--noheader", "--format=%A").split():
            self.inside("scancel", *jobs)
            eventually(lambda: not self.inside("squeue", "--noheader").strip())
        if left := self.leftovers():
            self.script("exec", "kill", "-KILL", *left)

    @contextlib.contextmanager
    def mounted(self, folder, *how):
        """A mount that only the cluster sees."""
        if self.script("exec", "mount", *how, folder).returncode:
            unavailable("the right to mount", "sudo make test")
        try:
            yield
        finally:
            self.inside("umount", "--lazy", folder)


@contextlib.contextmanager
def running_cluster(accounting):
    # pytest's own folders are too deep for a socket's path.
    folder = tempfile.mkdtemp(prefix="cluster-")
    cluster = Cluster(folder, accounting)
    try:
        if (started := cluster.script("up")).returncode:
            unavailable(f"Slurm ({started.stderr.strip()})", "sudo make tools")
        yield cluster
    finally:
        cluster.script("down")
        shutil.rmtree(folder, ignore_errors=True)


def eventually(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "it never happened"
        # Asking Slurm is costly, and must not take the CPU from the jobs.
        time.sleep(min(0.1 + 10 * (time.monotonic() - asked_at), 1))
