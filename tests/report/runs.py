"""Run folders, filled as a job fills them."""

import json

from torchx_prof.rundir.atomic import write_json
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.manifest import FORMAT
from torchx_prof.rundir.status import RankStatus, RunFile, WindowStatus
from torchx_prof.workers.reduce import write_summary


class Run:
    def __init__(self, path, world_size, attempt=0):
        self.path = path
        write_json(path / "run.json", {"format": FORMAT, "id": "1", "name": "demo", "world_size": world_size})
        self.attempt = RunDir(path).attempt(attempt)

    def window(self, rank, *traces, index=0, steps=None, summary=True, status="complete", reason=None):
        """Each trace is a path or a made-up Kineto trace."""
        window = WindowStatus(index, status, reason, steps or [], events=1)
        for number, trace in enumerate(traces):
            content = trace.text().encode() if hasattr(trace, "events") else trace.read_bytes()
            suffix = "json" if hasattr(trace, "events") else trace.name.partition(".")[2]
            path = self.add_file(window, rank, "trace", f"{number}.{suffix}", content)
            if summary:
                out = self.add_file(window, rank, "summary", f"{number}.summary.json.gz", b"")
                write_summary(path, out, rank=rank, host=f"node{rank}", steps=steps)
        return window

    def add_file(self, window, rank, kind, suffix, content):
        path = self.attempt.file_path(kind, window.index, rank, f"node{rank}", suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        window.files.append(RunFile(kind, str(path.relative_to(self.path))))
        return path

    def rank(self, rank, *windows, **fields):
        fields = {"host": f"node{rank}", "state": "ended", "status": "complete", "exit_code": 0, **fields}
        self.attempt.write_status(RankStatus(rank, windows=list(windows), **fields))
        return self

    def fill(self, traces):
        for rank, trace in enumerate(traces):
            self.rank(rank, self.window(rank, trace))
        return self

    def file(self, window, kind):
        return self.path / window.paths(kind)[0]

    def with_nvml(self, trace, **columns):
        """Rank 0, with samples that NVML took beside its trace."""
        window = self.window(0, trace)
        times = [10**9 + 50_000_000 * n for n in range(len(next(iter(columns.values()))))]
        device = {"device": 0, "pci": "0000:01:00.0", "samples": {"time_ns": times, **columns}}
        self.add_file(
            window, 0, "nvml", "nvml.json", {"format": 1, "source": "nvml-gpm", "devices": [device]}
        )
        return self.rank(0, window, metrics_source="nvml-gpm", metrics_reason="DCGM holds the counters")
