"""Traces that the first release misread, each against the truth that it was built or published with."""

import functools
import json

import pytest

from tests.needs import ROOT
from tests.report.inputs import MS, shared
from torchx_prof.cli.main import main
from torchx_prof.report.api import load_report

CASES = ROOT / "tests/data/cases"
case = functools.cache(lambda name, **options: load_report(CASES / name, **options))
public = functools.cache(lambda name: load_report(shared(f"public-traces/{name}")))


def found(report):
    return [(f.kind, f.ranks, round(f.lost_ns_per_step / MS)) for f in report.findings]


def finding(report, kind):
    (only,) = (f for f in report.findings if f.kind == kind)
    return only


def all_advice(report):
    return " ".join(f.advice for f in report.findings)


def test_a_balanced_pipeline_has_only_its_bubble():
    report = case("pipeline-balanced")
    assert (found(report), report.stragglers) == ([("pipeline_bubble", [], 30)], [])
    assert "gradient" not in all_advice(report)


def test_the_slow_stage_is_named_and_its_victim_is_not():
    report = case("pipeline-slow-stage-1")
    assert (found(report), report.stragglers) == (
        [("pipeline_bubble", [], 30), ("pipeline_imbalance", [1], 15)],
        [],
    )
    heavy = finding(report, "pipeline_imbalance")
    assert "90.0 ms a step against 60.0 ms" in heavy.text
    # Two micro-batches of 37.5 ms on each of two stages take 112.5 ms.
    assert heavy.saves_ns_per_step == pytest.approx(7.5 * MS, rel=0.01)


def test_separate_groups_are_not_compared():
    report = case("two-groups")
    assert report.stragglers == []
    assert not {f.kind for f in report.findings} & {"straggler", "imbalance"}
    assert any("several groups" in note for note in report.notes)


def test_the_wait_in_an_all_to_all_is_no_transfer():
    assert found(case("waits-aside")) == [("straggler", [1], 6)]


@pytest.mark.parametrize("name", ["allreduce-vllm", "allreduce-nccl-control"])
def test_any_librarys_all_reduce_shows_the_late_rank(name):
    assert found(case(name)) == [("straggler", [1], 5)]


def test_broadcasts_do_not_move_the_clocks(tmp_path):
    out = tmp_path / "timeline.json"
    assert main(["timeline", str(CASES / "broadcasts"), "-o", str(out)]) == 0
    ends = {}
    for event in json.loads(out.read_text())["traceEvents"]:
        if "AllReduce" in event["name"] and event["ph"] == "X":
            ends.setdefault(event["pid"], []).append(event["ts"] + event["dur"])
    first, second = ends.values()
    assert len(first) > 1
    assert first == pytest.approx(second, abs=1)
    assert [straggler.rank for straggler in case("broadcasts").stragglers] == [1]


def test_one_slow_step_is_a_spike():
    report = case("slow-middle-step.json")
    assert (report.step_ns, report.mean_step_ns, report.steps_left_out) == (10 * MS, 520 * MS // 3, [])
    assert (found(report), report.findings[0].evidence["steps"]) == ([("spikes", [0], 163)], [1])


def test_a_step_is_the_gpus_where_the_host_runs_ahead():
    job = case("host-ahead.json").to_json()["job"]
    assert (job["step_ns"], job["compute_ns"], job["exposed_comm_ns"]) == (30 * MS, 10 * MS, 20 * MS)


def test_pinned_copies_are_a_finding():
    assert found(case("copies.json")) == [("copies", [0], 97)]


def test_idle_time_with_no_cause_comes_first():
    report = case("idle-unmentioned.json")
    assert found(report) == [("unexplained_idle", [0], 65), ("exposed_communication", [0], 15)]
    assert "CUDA graph" in report.findings[0].advice


def test_a_stall_is_reported_in_its_range():
    report = case("stall-in-range.json")
    assert found(report) == [("host_stall", [0], 69)]
    assert report.findings[0].where.range == "Optimizer.step#Heavy.step"
    assert "`Optimizer.step#Heavy.step`" in report.verdict
    assert "logging" not in all_advice(report)


def test_the_heavy_last_stage_of_a_real_pipeline():
    report = public("straggler-analysis/heavy-last-stage")
    assert [(f.kind, f.ranks) for f in report.findings] == [
        ("pipeline_bubble", []),
        ("pipeline_imbalance", [6, 7]),
    ]
    assert (report.stragglers, "gradient" in all_advice(report)) == ([], False)
    assert report.step_ns == pytest.approx(2220 * MS, rel=0.005)
    assert report.replayed_step_ns == pytest.approx(report.step_ns, rel=0.03)
    assert finding(report, "pipeline_imbalance").saves_ns_per_step == pytest.approx(330 * MS, rel=0.25)


def test_the_longest_gaps_are_placed_in_the_optimizer():
    report = public("hta/trace_filter/sampled_rank-0.json.gz")
    longest = max(report.findings, key=lambda f: f.lost_ns_per_step)
    assert (longest.kind, longest.where.range) == ("unexplained_idle", "Optimizer.step#Shampoo.step")
    assert "all-to-alls" in finding(report, "exposed_communication").text
    assert "gradient" not in all_advice(report)


def test_no_part_of_a_step_costs_more_than_the_step():
    report = public("hta/cpu_only")
    assert report.step_ns == pytest.approx(210 * MS, rel=0.01)
    assert 0 < max(f.lost_ns_per_step for f in report.findings) < report.step_ns
    assert "344" not in report.verdict


def test_one_rank_cannot_tell_waits_from_transfers():
    report = public("hta/nccl_parser_config")
    assert any("cannot be told from transfers" in note for note in report.notes)
    assert (report.stragglers, "late ranks aside" in str(report)) == ([], False)


def test_a_v100_gets_no_advice_that_it_cannot_follow():
    report = public("hta/df_index_resolver")
    assert "fp16" in finding(report, "idle_tensor_cores").advice
    assert not any(word in all_advice(report) for word in ("bf16", "TF32", "set_float32_matmul_precision"))


def test_a_real_host_that_runs_ahead():
    report = public("tracelens/resnet-mi300.json.gz")
    assert [18.5 < step.duration_ns / MS < 19.05 for step in report.ranks[0].steps] == [True] * 3
    exposed = finding(report, "exposed_communication")
    # The host needs 16 ms, so hiding 11 ms of communication cannot save that much.
    assert exposed.saves_ns_per_step < 5 * MS < 10 * MS < exposed.lost_ns_per_step
    assert exposed.where.source == "train_ddp.py:82 in train_step"


def test_a_long_all_to_all_is_waiting():
    report = public("param/dlrm-8-ranks")
    ((waits,),) = report.waits.values()
    assert waits[1] > 7.6 * MS > 2 * MS > waits[7]
    assert not {f.kind for f in report.findings} & {"exposed_communication", "straggler", "pipeline_bubble"}
    assert any("wait up to" in note for note in report.notes)
