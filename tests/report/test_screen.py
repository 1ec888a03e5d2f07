"""The text report fits one screen, whatever it has to say, and says what it leaves out."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from rich.console import Console
from rich.text import Text

from tests.analysis.simulated_log import Part, SimulatedJob, healthy, with_fault
from tests.needs import ROOT
from tests.report.inputs import RECORDINGS, data_parallel, shared
from tests.report.runs import Run
from torchx_prof import load_report
from torchx_prof.cli.main import main
from torchx_prof.notation import MEMORY_MARK
from torchx_prof.report.render.console import plain
from torchx_prof.report.render.text import render
from torchx_prof.rundir import hangs, pulse, step_log
from torchx_prof.rundir.evidence import GpuState, Helper
from torchx_prof.rundir.hangs import Hang, HangRecord, StackGroup
from torchx_prof.rundir.tensor_stats import Key, Moments, write_file

LINES, COLUMNS = 40, 120
GIB = 2**30
LEFT = "Left for --full: "
NAN = "NaN or infinity: first in step 2, in 3 of the 7 values of the gradient of `block.17`."


def height(text):
    console = Console(width=COLUMNS)
    return sum(len(Text(line).wrap(console, COLUMNS)) for line in text.splitlines())


def busy_traces(first_step, late_ms):
    """Six ranks, of which rank 1 is late, with many kernels, operators, shapes and message sizes."""
    traces = data_parallel(6, data=lambda rank, step: 8 + late_ms * (rank == 1))
    for trace in traces:
        trace.header["deviceProperties"] = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
        for step in [event for event in trace.events if event["name"].startswith("ProfilerStep")]:
            step["name"] = f"ProfilerStep#{first_step + int(step['name'].partition('#')[2])}"
            start = step["ts"] / 1000 - trace.clock
            for n in range(8):
                shapes = {"Input Dims": [[512 * (n + 1), 512], [512, 512]], "Input type": ["float"] * 2}
                at = start + 1 + n / 2
                trace.add("cpu_op", "aten::mm", at, 0.1, **shapes).add(
                    "cpu_op", f"aten::op{n}", at + 0.2, 0.1
                )
                trace.kernel(f"sgemm_{n}", at + 0.1, 0.1, launch=at + 0.05)
        gpu = {"device": 0, "allocated": 7 * GIB, "reserved": 8 * GIB, "total": 80 * GIB, "outside": GIB}
        trace.range(MEMORY_MARK + json.dumps({"rss": GIB, "gpus": [gpu]}), start + 1, 0)
    return traces


def add_tensors(run, window, broken=(2,)):
    moments = {
        Key(step, f"block.{layer}", "gradient"): Moments(4, 3 * (layer == 17 and step in broken), max=1.0)
        for step in range(5)
        for layer in range(30)
    }
    write_file(run.add_file(window, 0, "tensors", "tensors.json", b""), ["max"], moments)


def add_hang(run):
    def stack(name):
        return [f"train.py:{line} in {name}_{line}" for line in range(8)]

    groups = [StackGroup([rank], stack(f"rank{rank}"), hosts=[f"node{rank}"]) for rank in (1, 0, 2, 3, 4, 5)]
    groups[0].helpers = [Helper(pid, "running", stack(f"worker{pid}"), loads=True) for pid in range(8)]
    groups[0].gpus = [GpuState(0, own=True, util_pct=0)]
    hang = Hang(400, [1], "The job hangs in step 400: rank 1 is stuck.", groups, advice="Look there.")
    run.attempt.hangs.mkdir(parents=True)
    hangs.save(run.attempt, HangRecord(1, 0, 300, hang), [])
    standing = pulse.NodePulse("node0", 0, [pulse.RankPulse(rank, 400, 400) for rank in range(6)])
    run.attempt.watch.mkdir()
    (run.attempt.watch / f"rank0.node0{pulse.SUFFIX}").write_bytes(standing.to_line() + pulse.END)


def add_step_log(run):
    parts = with_fault(healthy(0), Part(0.1, "train.py:42 in augment"), lambda r, s: r == 1 and s >= 200)
    job = SimulatedJob(parts, ranks=6, memory=lambda rank, step: (GIB + step * 2**22, 0)).run(400)
    lines = [batch.to_line() for batches in job.batches for batch in batches]
    (run.attempt.watch / f"rank0.node0{step_log.SUFFIX}").write_bytes(b"".join(lines))


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A run that has all that a report can tell of."""
    run = Run(tmp_path_factory.mktemp("everything"), 16)
    traces = [busy_traces(100 * index, 20 + 20 * index) for index in range(5)]
    for rank in range(6):
        windows = [run.window(rank, traces[index][rank], index=index) for index in range(5)]
        if rank == 0:
            add_tensors(run, windows[0])
            samples = {"time_ns": [10**9 + 50_000_000 * n for n in range(4)], "power_w": [300] * 4}
            devices = [{"device": 0, "pci": "0000:01:00.0", "samples": samples}]
            nvml = {"format": 1, "source": "nvml", "devices": devices}
            run.add_file(windows[0], 0, "nvml", "nvml.json", nvml)
        run.rank(rank, *windows, state="running", exit_code=None, notes=[f"note {rank}: " + "word " * 30])
    for rank in range(6, 16):
        run.rank(rank, status="missing", reason=f"reason {rank}: " + "word " * 30)
    add_hang(run)
    add_step_log(run)
    return run.path


def test_with_everything_at_once_the_verdict_findings_and_incomplete_ranks_stay(everything):
    report = load_report(everything)
    unlimited, text = plain(render(report, rows=5)), str(report)
    starts = [
        "The job hangs",
        "Also:",
        "NaN",
        "  loader worker",
        "Rank 6 missing",
        "Not every rank",
        "Window 0",
    ]
    starts += ["Whole run", "Step:", "Compute:", "Memory:", "GPU metrics", "Rank  ", "Kernel", "Operator"]
    starts += ["Collective", "Shape", "Tensor"]
    assert [start for start in starts if f"\n{start}" not in f"\n{unlimited}"] == []
    assert height(unlimited) > 4 * LINES

    lines = text.splitlines()
    assert LINES - 3 <= height(text) <= LINES
    assert lines[0] == report.verdict
    kept = [finding.text for finding in report.findings[:3]] + report.problems()[:3] + [NAN]
    assert [line for line in kept if line.rstrip() not in lines] == []
    assert "  train.py:7 in rank1_7" in lines and "Kernel" not in text
    assert lines[-1].startswith(LEFT) and len(lines[-1]) <= COLUMNS


@settings(max_examples=25)
@given(st.data())
def test_no_length_of_any_sentence_overflows_the_screen(loaded_once, data):
    report, findings, hang = loaded_once
    words = st.sampled_from(["a ", "x" * 61 + " ", "x" * 500, "語", "\n", "\x1b"])
    sentences = st.builds(str.__mul__, words, st.sampled_from([1, 5, 100, 3000]))
    report.findings = [
        structs.replace(finding, text=data.draw(sentences), advice=data.draw(sentences))
        for finding in findings[: data.draw(st.integers(1, 4))] * data.draw(st.sampled_from([1, 50]))
    ]
    report.name, report.notes = data.draw(sentences), data.draw(st.lists(sentences, max_size=5))
    report.hang = data.draw(st.sampled_from([hang, None]))
    hang.groups[0].remark = report.job.ranks[6].reason = data.draw(sentences)
    text = str(report)
    assert height(text) <= LINES
    assert NAN in text and "\nRank 6 missing" in text


@pytest.fixture(scope="module")
def loaded_once(everything):
    report = load_report(everything)
    return report, report.findings, report.hang


@pytest.mark.parametrize("flags", [["--full"], ["--top", "5"]])
def test_what_is_asked_for_is_not_limited(everything, capsys, flags):
    main(["report", str(everything), *flags])
    text = capsys.readouterr().out
    assert LEFT not in text and "in worker7_7" in text and "\nShape" in text


@pytest.mark.parametrize("flags", [[], ["--top", "0"], ["--top", "1"], ["--full"]])
def test_a_tensor_that_is_not_finite_is_always_named(tmp_path, capsys, flags):
    run = Run(tmp_path, 1)
    add_tensors(run, window := run.window(0, *data_parallel(1)), broken=(2, 3, 4))
    main(["report", str(run.rank(0, window).path), *flags])
    assert f"{NAN} Also in 2 more tensors, up to step 4." in capsys.readouterr().out.splitlines()


def test_a_hang_keeps_whole_stacks_with_the_culprits_first(tmp_path):
    run = Run(tmp_path, 6)
    for rank in range(6):
        run.rank(rank, state="running", exit_code=None)
    add_hang(run)
    text = str(load_report(tmp_path))
    shown = re.findall(r"in (\w+)_\d", text)
    assert {name: shown.count(name) for name in shown} == {"rank1": 8, "worker0": 8, "rank0": 8}
    assert re.findall(r"^Rank (\d) on", text, re.MULTILINE) == ["1", "0", "2", "3"]
    assert height(text) <= LINES and text.endswith(f"{LEFT}more stacks.")


def test_tables_that_do_not_bear_on_the_findings_go_first():
    report = load_report(shared("public-traces/hta/trace_filter"))
    assert [finding.kind for finding in report.findings[:2]] == ["host_stall", "exposed_communication"]
    text = str(report)
    assert "\nOperator" in text and "\nCollective" in text and "\nShape" not in text
    assert text.endswith(f"{LEFT}kernels, shapes, more operators.")


def test_a_report_that_fits_loses_nothing():
    report = load_report(ROOT / "tests/data/cases/broadcasts")
    assert LEFT not in str(report) and str(report) == plain(render(report, rows=5))


def test_a_real_recording_keeps_every_table_with_fewer_rows():
    text = str(load_report(RECORDINGS / "torch-straggler"))
    assert height(text) <= LINES
    assert all(f"\n{title}" in text for title in ("Rank ", "Kernel", "Operator", "Collective", "Shape"))
    assert text.endswith(f"{LEFT}more kernels, more operators.")


def test_the_verdict_is_followed_by_its_saving(tmp_path):
    run = Run(tmp_path, 2).fill(data_parallel(2, data=lambda rank, step: 1 + 40 * rank))
    assert str(load_report(run.path)).splitlines()[2] == "  Fixing this alone saves 40.0 ms a step."
