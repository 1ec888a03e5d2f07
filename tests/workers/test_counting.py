import gzip
import json

from tests.needs import ROOT
from torchx_prof.nsys.program import export_sqlite
from torchx_prof.workers import counting

RECORDINGS = ROOT / "tests" / "data" / "recordings"


def test_nsys_reports_from_a_gpu(nsys, tmp_path):
    counts = []
    for number, name in enumerate(["nsys-straggler/rank0", "nsys-straggler/rank1", "nsys-empty-ranks/rank1"]):
        export_sqlite(nsys, RECORDINGS / f"{name}.nsys-rep", tmp_path / f"{number}.sqlite", tmpdir=tmp_path)
        counts.append(counting.count_nsys(tmp_path / f"{number}.sqlite"))
    assert [count.has_counters for count in counts] == [True, False, False]
    assert [count.steps for count in counts] == [{6, 7, 8, 9, 10}] * 2 + [set()]
    assert counts[0].events > counts[0].cuda_events > 1000
    assert counts[2].events == 0


def test_a_kineto_trace_counts_alike_in_any_pieces(monkeypatch):
    trace = RECORDINGS / "torch-straggler" / "rank0.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    whole = counting.count_kineto(trace)
    assert whole.events == sum(event.get("cat", "Trace") != "Trace" for event in events)
    assert whole.cuda_events > 1000 and len(whole.steps) == 5
    monkeypatch.setattr(counting, "_CHUNK", 997)
    assert counting.count_kineto(trace) == whole
