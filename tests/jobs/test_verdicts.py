"""Real jobs with no annotations and one fault each, and the report's verdict on them."""

import sys

import pytest

from tests.support.runs import PROGRAMS, source_line, succeeded
from torchx_prof import Profile, submit

MS = 1_000_000
SLOW_JOB = PROGRAMS / "slow_job.py"
# What a busy host cannot bring about. It can make a step spike, and gloo's transfers slow.
STEADY = ("straggler", "input_stall", "host_stall", "pipeline_imbalance", "pipeline_bubble")


def profiled(backend, steps, *words):
    command = [sys.executable, SLOW_JOB, *words, f"steps={steps.partition(':')[2]}"]
    job = submit(
        command, ranks_per_node=2, profile=Profile(backend=backend, steps=steps), scheduler="local_cwd"
    )
    succeeded(job)
    report = job.report()
    assert report.complete
    return report


def steady(report):
    return {finding.kind: finding for finding in report.findings if finding.kind in STEADY}


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_slow_data_loader_is_named(backend):
    report = profiled(backend, "2:8", "ddp", "load=0.4", "work=0.05")
    ((kind, finding),) = steady(report).items()
    assert (kind, finding.ranks, finding.where.phase) == ("input_stall", [0, 1], "data")
    assert finding.where.source == source_line(SLOW_JOB, 'setting("load")', "__getitem__")
    assert report.verdict == finding.text
    # A sleep is never shorter than asked.
    for phases in (rank.phases for rank in report.ranks):
        assert phases["data"] > 395 * MS and phases["forward"] > 45 * MS and phases["backward"] > 95 * MS
        assert phases["data"] == max(phases.values())


def test_one_ranks_slow_data_loader_is_named_under_nsys():
    report = profiled("nsys", "2:8", "ddp", "load=0,0.4", "work=0.05")
    assert [(kind, f.ranks, f.where.range) for kind, f in steady(report).items()] == [
        ("straggler", [1], "data")
    ]


@pytest.mark.parametrize(("schedule", "backend", "heavy"), [("1f1b", "nsys", 1), ("gpipe", "torch", 0)])
def test_a_pipelines_heavy_stage_is_named(schedule, backend, heavy):
    work = ",".join("0.1" if rank == heavy else "0.05" for rank in range(2))
    report = profiled(backend, "2:7", schedule, f"work={work}", "micro_batches=3")
    assert {kind: f.ranks for kind, f in steady(report).items()} == {
        "pipeline_imbalance": [heavy],
        "pipeline_bubble": [],
    }
    assert report.stragglers == []
    assert report.replayed_step_ns == pytest.approx(report.step_ns, rel=0.1)


@pytest.mark.parametrize(("schedule", "backend"), [("1f1b", "torch"), ("gpipe", "nsys")])
def test_nobody_is_named_in_an_even_pipeline(schedule, backend):
    report = profiled(backend, "2:7", schedule, "work=0.1", "micro_batches=2")
    assert {kind: finding.ranks for kind, finding in steady(report).items()} == {"pipeline_bubble": []}


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_pause_every_tenth_step_is_named_with_its_rank_and_function(backend):
    report = profiled(backend, "10:22", "ddp", "pause=0,2", "work=0.05")
    finding = report.findings[0]
    assert (finding.kind, finding.ranks, finding.evidence["steps"]) == ("spikes", [1], [10, 20])
    assert finding.where.source == source_line(SLOW_JOB, 'setting("pause")', "write_checkpoint")
    assert steady(report) == {}
    assert report.mean_step_ns > report.step_ns + 200 * MS
