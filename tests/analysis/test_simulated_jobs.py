"""Jobs with several kinds of group, jitter and clocks that differ, each with one planted fault or none."""

from dataclasses import replace

import pytest

from tests.analysis.simulated_job import MS, Shape, blamed, random_job, report_of, step_ns

JOBS = 100


def test_the_planted_rank_or_stage_is_named_and_no_other():
    faulty = named = 0
    for seed in range(JOBS):
        shape, fault = random_job(seed)
        report = report_of(shape)
        found = blamed(report)
        assert found in ([], [fault]), f"seed {seed}"
        assert [s.rank for s in report.stragglers] == [
            r for k, ranks in found for r in ranks if k == "straggler"
        ]
        assert report.replayed_step_ns == pytest.approx(report.step_ns, rel=0.03), f"seed {seed}"
        faulty, named = faulty + bool(fault), named + bool(found)
    assert JOBS / 2 < faulty < 0.75 * JOBS
    assert named >= 0.95 * faulty


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_savings_equal_those_of_the_mended_job(schedule, named):
    even = Shape(
        2, 2, 4, micro_batches=8, steps=4, schedule=schedule, jitter=0.01, clock_offset_ms=80, named=named
    )
    heavy = replace(even, slow=dict.fromkeys(even.stage_ranks(2), 1.4))
    spread = replace(even, slow=dict.fromkeys(range(even.size), 1.1))
    for faulty, mended, kind in [
        (replace(even, slow={5: 1.5}), even, "straggler"),
        (replace(even, loading_ms={1: 70}), even, "straggler"),
        (replace(even, loading_ms=dict.fromkeys(even.stage_ranks(0), 70)), even, "input_stall"),
        (heavy, spread, "pipeline_imbalance"),
    ]:
        findings = {finding.kind: finding for finding in report_of(faulty).findings}
        assert findings.keys() == {kind, "pipeline_bubble"}
        assert findings[kind].saves_ns_per_step == pytest.approx(
            step_ns(faulty) - step_ns(mended), rel=0.1 if named else 0.2
        )


@pytest.mark.parametrize("named", [True, False])
def test_an_even_pipeline_has_only_its_bubble(named):
    report = report_of(Shape(2, 1, 4, micro_batches=4, named=named))
    (bubble,) = report.findings
    assert (bubble.kind, bubble.ranks) == ("pipeline_bubble", [])
    # Three stages' forward and backward passes of one micro-batch.
    assert bubble.saves_ns_per_step == pytest.approx(90 * MS, rel=0.05)
    assert any("name no peers" in note for note in report.notes) is not named


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(
    "kind",
    [
        {"named": False, "opening_ms": 5},
        {"named": False, "closing": False},
        {"named": False, "closing": False, "clock_offset_ms": 80},
        {"named": False, "shows_sends": False},
        {"named": True, "shows_sends": False},
    ],
    ids=str,
)
def test_a_pipeline_is_known_from_little(stages, kind):
    even = Shape(1, 1, stages, micro_batches=8, **kind)
    assert [finding.kind for finding in report_of(even).findings] == ["pipeline_bubble"]
    heavy = replace(even, slow={stages - 1: 1.5})
    report = report_of(heavy)
    assert blamed(report) == [("pipeline_imbalance", [stages - 1])]
    spread = replace(even, slow=dict.fromkeys(range(stages), 1 + 0.5 / stages))
    (saves,) = (f.saves_ns_per_step for f in report.findings if f.kind != "pipeline_bubble")
    assert saves == pytest.approx(step_ns(heavy) - step_ns(spread), rel=0.2)


def test_a_hot_expert_is_a_straggler_and_no_pipeline():
    (finding,) = report_of(Shape(4, experts=4, slow={2: 1.5}, jitter=0.02)).findings
    assert (finding.kind, finding.ranks, "router" in finding.advice) == ("straggler", [2], True)


@pytest.mark.parametrize("seed", range(3))
def test_much_jitter_among_many_ranks_names_nobody(seed):
    assert blamed(report_of(Shape(48, steps=3, jitter=0.15, seed=seed))) == []
