import contextlib
import gzip
import json
import sqlite3

from tests.needs import ROOT
from torchx_prof import notation
from torchx_prof.agent.backends.kineto_marks import KinetoMarks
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


def test_a_trace_with_only_the_agents_marks_is_empty(tmp_path):
    names = [
        notation.PHASE_MARK + "gc",
        notation.SOURCE_MARK + "train.py:1 in f",
        notation.COMM_MARK + '{"op":"send","group":"0"}',
        notation.WAIT_MARK,
    ]
    marks = KinetoMarks()
    for name in names:
        marks.begin(name, 0)()
    (trace := tmp_path / "trace.json").write_bytes(b'{"traceEvents": [%s{}]}' % b"".join(marks.events(0)))
    assert counting.count_kineto(trace).events == 0

    with contextlib.closing(sqlite3.connect(export := tmp_path / "trace.sqlite")) as db:
        db.executescript("""
            CREATE TABLE NVTX_EVENTS (text, start, "end", eventType, globalTid, textId);
            CREATE TABLE StringIds (id, value);
            CREATE TABLE ANALYSIS_DETAILS (duration);
        """)
        for added, events in ((names, 0), (["the program's"], 1)):
            db.executemany("INSERT INTO NVTX_EVENTS VALUES (?, 1, 2, 60, 0, NULL)", zip(added))
            db.commit()
            assert counting.count_nsys(export).events == events
