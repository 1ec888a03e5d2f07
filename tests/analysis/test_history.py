"""What the report says of a step log, on simulated jobs with one fault or none."""

import random
import re

import numpy as np
import pytest

from tests.analysis.simulated_log import GIB, MIB, WAIT, Part, SimulatedJob, healthy, with_fault
from torchx_prof.analysis.blame.where import Where
from torchx_prof.analysis.findings.finding import Finding
from torchx_prof.analysis.history.analysis import SavedWindow
from torchx_prof.analysis.history.levels import slow_stretch
from torchx_prof.node.watch.trigger import SlowTrigger

MS = 1_000_000
LINE = "train.py:42 in augment"
SEEDS = pytest.mark.parametrize("seed", range(5))


def only(findings, kind):
    assert [finding.kind for finding in findings] == [kind], [finding.text for finding in findings]
    return findings[0]


def triggers(job, factor=1.3):
    """The steps at which rank 0's log makes the trigger fire."""
    trigger, fired = SlowTrigger(factor), []
    for batch in job.batches[0]:
        if trigger.hear(batch.rows):
            fired.append(batch.rows[-1][0])
            trigger.start_afresh()
    return fired


@pytest.mark.parametrize("seed", range(40))
def test_a_healthy_job_gets_no_finding_and_triggers_nothing(seed):
    chosen = random.Random(seed).choice
    shape = (chosen([0.01, 0.1, 2]), chosen([0.02, 0.1, 0.25]), chosen([100, 250]), chosen([0, 60, 170]))
    job = SimulatedJob(healthy(seed, *shape), chosen([1, 2, 8]), seed, gpu=seed % 2, profiled=range(9, 16))
    assert triggers(job.run(600)) == []
    assert [finding.text for finding in job.findings()] == []


def test_the_figures_and_the_pauses_of_a_healthy_job():
    entry = SimulatedJob(healthy(0, 0.1, 0.01, 100, 200)).run(600).analysis().entry
    assert (entry.steps, entry.first_step) == (600, 0)
    assert entry.median_step_ns == pytest.approx(103 * MS, rel=0.02)
    assert entry.mean_step_ns == pytest.approx(103 * MS + (5 * 900 + 3 * 3000 + 240) * MS / 600, rel=0.02)
    assert entry.phases["data"] == pytest.approx(3 * MS, rel=0.01)
    assert [(pause.phase, pause.count) for pause in entry.pauses] == [("evaluation", 3), ("checkpoint", 2)]


@SEEDS
@pytest.mark.parametrize(("step_s", "extra_s"), [(0.02, 0.02), (0.1, 0.06), (2, 0.7)])
def test_a_slowdown_is_named_with_its_step_rank_and_line(seed, step_s, extra_s):
    parts = with_fault(healthy(seed, step_s, 0.03), Part(extra_s, LINE), lambda r, s: r == 1 and s >= 300)
    job = SimulatedJob(parts, seed=seed).run(500)
    (fired,) = triggers(job, 1.25)
    found = only(job.findings(), "slowdown")
    assert (found.evidence["from_step"], found.ranks, found.where.source) == (300, [1], LINE)
    assert found.lost_ns_per_step == pytest.approx(extra_s * 1e9, rel=0.15)
    assert "from step 300 on" in found.text and f"by rank 1 on node0 at {LINE}" in found.text
    assert 300 < fired < 320 + 4 / step_s


@pytest.mark.parametrize(("step", "extra_s"), [(299, 0.025), (303, 0.2)])
def test_a_step_that_overruns_by_chance_does_not_move_a_slowdowns_start(step, extra_s):
    parts = with_fault(healthy(0, 0.02, 0.03), Part(0.16, LINE), lambda r, s: r == 1 and s >= 300)
    parts = with_fault(parts, Part(extra_s), lambda r, s: s == step)
    assert only(SimulatedJob(parts).run(400).findings(), "slowdown").evidence["from_step"] == 300


@pytest.mark.parametrize(("extra_s", "words"), [(0.1, r"is 9\d% longer"), (1.0, r"is 10\.\d times as long")])
def test_a_large_slowdown_is_told_as_a_factor(extra_s, words):
    parts = with_fault(healthy(0), Part(extra_s, LINE), lambda r, s: r == 1 and s >= 100)
    assert re.search(words, only(SimulatedJob(parts).run(200).findings(), "slowdown").text)


@SEEDS
def test_a_slow_network_blames_no_rank_though_one_stage_always_works_longer(seed):
    parts = with_fault(healthy(seed), Part(0.05, LINE), lambda rank, step: rank == 2)
    job = SimulatedJob(parts, seed=seed, transfer=lambda step: 0.002 if step < 300 else 0.1).run(500)
    found = only(job.findings(), "slowdown")
    assert (found.ranks, found.where.source) == ([], None)
    assert "No rank's own work" in found.text


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (Part(0.05, "data.py:30 in decode", "data"), "in `data` at data.py:30 in decode"),
        (Part(0.05, phase="gc"), "in `gc`."),
        (Part(0.05, starved=True), "waiting for a CPU"),
    ],
)
def test_a_slowdown_in_a_phase_or_for_lack_of_a_cpu(part, words):
    job = SimulatedJob(with_fault(healthy(0), part, lambda r, s: r == 3 and s >= 200)).run(500)
    found = only(job.findings(), "slowdown")
    assert found.ranks == [3] and words in found.text


def test_a_slowdown_that_has_passed_and_one_that_creeps():
    parts = with_fault(healthy(0), Part(0.1, LINE), lambda r, s: r == 0 and 400 <= s < 520)
    found = only(SimulatedJob(parts).run(1000).findings(), "slowdown")
    assert (found.evidence["from_step"], found.evidence["until_step"], found.ranks) == (400, 520, [0])
    assert found.saves_ns_per_step == pytest.approx(12 * MS, rel=0.1)

    usual = healthy(0, jitter=0.02)
    creeping = SimulatedJob(lambda r, s: [Part(s / 30_000 * (r == 1), LINE), *usual(r, s)]).run(3000)
    found = only(creeping.findings(), "slowdown")
    assert "grows from" in found.text and found.ranks == [1]
    assert found.evidence["step_ns"] == pytest.approx(195 * MS, rel=0.1)


def test_the_cost_that_a_profiler_leaves_behind_is_a_note_and_no_trigger():
    parts = with_fault(healthy(0), Part(0.04, WAIT, waits=True), lambda r, s: s >= 200)
    job = SimulatedJob(parts, gpu=True, profiled=range(200, 208)).run(500)
    assert triggers(job) == []
    analysis = job.analysis()
    assert analysis.with_findings([], whole_run=True) == []
    assert "profiler's own cost" in analysis.notes[0]


@pytest.mark.parametrize(("late_ms", "ranks"), [(50, [2]), (10, [])])
def test_a_triggered_window_names_a_slow_gpu_unless_its_straggler_is_of_another_size(late_ms, ranks):
    parts = with_fault(healthy(0), Part(0.05, WAIT, waits=True), lambda r, s: r == 2 and s >= 300)
    job = SimulatedJob(parts, gpu=True, profiled=range(380, 388)).run(450)
    straggler = Finding("straggler", "", "", late_ms * MS, [2], {}, where=Where(phase="backward"))
    analysis = job.analysis(windows=[SavedWindow(0, [381, 382], "triggered")])
    found, second = analysis.with_findings([straggler], whole_run=False)
    assert (found.kind, found.ranks, found.evidence["window"], second) == ("slowdown", ranks, 0, straggler)


@SEEDS
@pytest.mark.parametrize(("step_s", "pause_s"), [(0.02, 0.2), (0.1, 0.15), (2, 2)])
def test_a_pause_every_tenth_step(seed, step_s, pause_s):
    parts = with_fault(healthy(seed, step_s), Part(pause_s, LINE), lambda r, s: r == 2 and s % 10 == 0)
    job = SimulatedJob(parts, seed=seed).run(300)
    assert triggers(job) == []
    found = only(job.findings(), "spikes")
    assert (found.ranks, found.where.source, found.evidence["every_steps"]) == ([2], LINE, 10)
    assert set(found.evidence["steps"]) <= set(range(10, 300, 10)) and found.evidence["count"] >= 27
    assert found.evidence["share_pct"] == pytest.approx(100 * pause_s / (10.5 * step_s + pause_s), rel=0.15)


def test_one_stall_gets_its_line_and_one_that_nobody_works_in_blames_nobody():
    parts = with_fault(healthy(0), Part(4, LINE), lambda r, s: (r, s) == (1, 77))
    found = only(SimulatedJob(parts).run(300).findings(), "spikes")
    assert (found.evidence["steps"], found.ranks, found.where.source) == ([77], [1], LINE)

    job = SimulatedJob(healthy(0), transfer=lambda step: 4 if step == 77 else 0.002).run(300)
    found = only(job.findings(), "spikes")
    assert (found.evidence["steps"], found.ranks, found.where.source) == ([77], [], None)


def test_a_host_that_catches_up_with_its_gpu_has_no_spikes():
    parts = with_fault(healthy(0, 0.01), Part(0.4, WAIT, waits=True), lambda r, s: s % 10 == 0)
    assert SimulatedJob(parts, gpu=True).run(300).findings() == []


@pytest.mark.parametrize(("every", "seconds", "named"), [(10, 0.3, True), (100, 15, True), (100, 1, False)])
def test_checkpoints_are_spikes_only_if_they_are_frequent_or_costly(every, seconds, named):
    part = Part(seconds, "io.py:5 in dump", "checkpoint")
    job = SimulatedJob(with_fault(healthy(0), part, lambda r, s: r == 0 and s % every == 0)).run(500)
    assert [(f.kind, f.ranks, f.where.phase) for f in job.findings()] == [
        ("spikes", [0], "checkpoint")
    ] * named


def test_collections_on_changing_ranks_are_one_finding():
    chosen = {random.Random(step).randrange(20, 400): step % 4 for step in range(12)}
    parts = with_fault(healthy(0), Part(0.4, phase="gc"), lambda r, s: chosen.get(s) == r)
    found = only(SimulatedJob(parts).run(400).findings(), "spikes")
    assert (found.where.phase, found.ranks, found.evidence["steps"]) == ("gc", [0, 1, 2, 3], sorted(chosen))


def test_thinning_keeps_the_outliers_the_sums_and_the_first_slow_step():
    parts = with_fault(healthy(0, 0.05, 0.02), Part(0.3, LINE), lambda r, s: r == 1 and s % 10 == 0)
    parts = with_fault(parts, Part(9, "log.py:3 in flush"), lambda r, s: (r, s) == (0, 12_345))
    parts = with_fault(parts, Part(0.05, "aug.py:8 in crop"), lambda r, s: r == 0 and s >= 30_003)
    job = SimulatedJob(parts, ranks=2).run(40_000)
    analysis = job.analysis(thinned=True)
    found = {f.where.source: f for f in analysis.with_findings([], whole_run=True)}
    assert max(len(rank.rows) + len(rank.log.long_steps) for rank in analysis.history.ranks.values()) < 3000
    assert analysis.entry.steps == 40_000
    assert analysis.entry.total_ns == pytest.approx(job.now_ns, rel=0.001)
    assert {source: finding.ranks for source, finding in found.items()} == {
        LINE: [1],
        "log.py:3 in flush": [0],
        "aug.py:8 in crop": [0],
    }
    assert found["log.py:3 in flush"].evidence["steps"] == [12_345]
    assert found["aug.py:8 in crop"].evidence["from_step"] == 30_003
    assert found[LINE].evidence["every_steps"] == 10
    assert found[LINE].evidence["count"] == pytest.approx(4000, rel=0.05)


def test_a_leak_is_named_with_its_rate_and_the_time_to_the_limit():
    job = SimulatedJob(healthy(0), memory=lambda r, s: (GIB + 2 * MIB * s * (r == 3), 0)).run(400)
    found = only(job.findings(), "memory_growth")
    assert (found.ranks, found.evidence["bytes_per_step"]) == ([3], pytest.approx(2 * MIB, rel=0.01))
    # Ranks 2 and 3 share their host's 64 GiB.
    assert found.evidence["step_at_limit"] == pytest.approx(62 * 512, abs=5)
    assert found.evidence["seconds_to_limit"] == pytest.approx((62 * 512 - 400) * 0.106, rel=0.05)
    assert "host memory of rank 3 on node1 grows by 2.0 MiB a step" in found.text


def test_a_leak_on_the_gpu_that_begins_midway():
    job = SimulatedJob(
        healthy(0), gpu=True, memory=lambda r, s: (GIB, GIB + MIB * max(s - 300, 0) * (r == 0))
    )
    found = only(job.run(700).findings(), "memory_growth")
    assert (found.ranks, found.evidence["memory"], found.evidence["limit_bytes"]) == ([0], "gpu", 80 * GIB)


@pytest.mark.parametrize(
    "memory",
    [
        lambda step: min(step, 200) * MIB,
        lambda step: int(GIB * (1 - 0.98**step)),
        lambda step: GIB * (step > 333),
        lambda step: step % 70 * 10 * MIB,
        lambda step: random.Random(step).randrange(GIB),
        lambda step: step * 100,
    ],
    ids=["a cache", "an allocator", "one jump", "freed now and then", "noise", "harmless"],
)
def test_memory_that_is_no_leak(memory):
    assert SimulatedJob(healthy(0), memory=lambda r, s: (GIB + memory(s), 0)).run(600).findings() == []


@pytest.mark.parametrize("ranks", [[1], [0, 1, 2, 3]])
def test_an_input_stall(ranks):
    part = Part(0.08, "data.py:30 in decode", "data")
    found = only(
        SimulatedJob(with_fault(healthy(0), part, lambda r, s: r in ranks)).run(99).findings(), "input_stall"
    )
    assert (found.ranks, found.where.source) == (ranks, part.line)
    assert found.lost_ns_per_step == pytest.approx(83 * MS, rel=0.01)


@pytest.mark.parametrize(("late_steps", "start", "during_us"), [(40, 300, 260_000), (12, 208, 64_000)])
def test_a_small_rise_is_not_the_start_of_a_far_larger_one_that_lasts(late_steps, start, during_us):
    lengths = [52_000] * 208 + [64_000] * 92 + [260_000] * late_steps
    stretch = slow_stretch(np.array([[step, 1, 0, us] for step, us in enumerate(lengths)]), 1.2)
    assert (stretch.rows.start, stretch.during_us) == (start, during_us)
