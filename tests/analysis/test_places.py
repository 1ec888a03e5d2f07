"""Where findings put the time, how steps are split into phases, and advice that fits the evidence."""

import pytest

from tests.report.inputs import MS, Kineto, repeated, report_on

MARKS = 999  # the agent's marks have tracks of their own


def test_the_agents_phases_split_a_step_and_stay_out_of_the_ranges(tmp_path):
    def fill(trace, now):
        for name, start, length in [
            ("data", 0, 10),
            ("forward", 10, 30),
            ("gc", 20, 5),
            ("backward", 40, 50),
        ]:
            trace.range(f"torchx_prof:phase {name}", now + start, length, tid=MARKS)
        trace.range("mine", now + 12, 3)

    (rank,) = report_on(tmp_path, repeated(fill)).to_json()["ranks"]
    phases = {name: ns // MS for name, ns in rank["phases"].items()}
    assert phases == {"data": 10, "forward": 25, "backward": 50, "gc": 5, "other": 10} | dict.fromkeys(
        ["optimizer", "checkpoint", "compile"], 0
    )
    assert [step["phases"] for step in rank["steps"]] == [rank["phases"]] * 4
    assert [row["name"] for row in rank["averages"]["ranges"]] == ["mine"]


def test_a_phase_lasts_until_the_gpu_has_done_its_work(tmp_path):
    def fill(trace, now):
        trace.range("forward", now, 1).kernel("k", now, 30).range("data", now + 2, 20)
        trace.range("backward", now + 23, 1).kernel("k", now + 30, 65, launch=now + 23)

    phases = report_on(tmp_path, repeated(fill)).ranks[0].phases
    assert [phases[name] // MS for name in ("forward", "data", "backward", "other")] == [30, 0, 65, 5]


def test_a_trace_with_no_phases_has_none(tmp_path):
    assert (
        report_on(tmp_path, repeated(lambda trace, now: trace.kernel("k", now, 100))).ranks[0].phases is None
    )


@pytest.mark.parametrize("start", [0, 40])
@pytest.mark.parametrize(
    ("category", "name", "where", "advice"),
    [
        ("user_annotation", "log_images", {"range": "log_images"}, "that line"),
        ("cuda_runtime", "cudaMalloc", {"operator": "cudaMalloc", "call": "cudaMalloc"}, "allocator"),
        ("user_annotation", "torchx_prof:phase gc", {"range": "gc", "phase": "gc"}, "gc.freeze"),
    ],
)
def test_a_stall_is_reported_where_it_lies(tmp_path, start, category, name, where, advice):
    def fill(trace, now):
        trace.add(category, name, now + start, 30).kernel("k", now + start + 30, 70 - start)
        trace.range("torchx_prof:at train.py:42 in log", now + start, 30, tid=MARKS)
        if start:
            trace.kernel("k", now, start)

    (finding,) = report_on(tmp_path, repeated(fill)).to_json()["findings"]
    assert (finding["kind"], advice in finding["advice"]) == ("host_stall", True)
    assert {key: value for key, value in finding["where"].items() if value} == {
        **where,
        "source": "train.py:42 in log",
    }
    assert finding["text"].endswith("at train.py:42 in log.")
    assert finding["saves_ns_per_step"] == pytest.approx(30 * MS, rel=0.01)


def test_the_innermost_range_that_holds_the_stall_is_named(tmp_path):
    def fill(trace, now):
        trace.kernel("k", now, 60).range("outer", now + 10, 89).range("inner", now + 60, 38)
        trace.range("brief", now + 61, 2).add("cpu_op", "aten::nonzero", now + 63, 34).kernel(
            "k", now + 99, 1
        )

    where = report_on(tmp_path, repeated(fill)).findings[0].where
    assert (where.range, where.operator) == ("inner", "aten::nonzero")


def test_a_synchronisation_is_placed_at_its_call(tmp_path):
    def fill(trace, now):
        trace.kernel("k", now, 80).add("cpu_op", "aten::item", now + 5, 75.2)
        trace.call("cudaStreamSynchronize", now + 5.1, 75).kernel("k", now + 99, 1)
        trace.range("torchx_prof:at train.py:7 in main", now + 5, 75.5, tid=MARKS)

    (finding,) = report_on(tmp_path, repeated(fill)).findings
    assert (finding.kind, finding.where.operator, finding.where.range) == (
        "synchronisation",
        "aten::item",
        None,
    )
    assert finding.where.source == "train.py:7 in main"


def test_a_named_stall_after_a_synchronisation_is_not_put_on_that(tmp_path):
    def fill(trace, now):
        trace.kernel("k", now, 40).call("cudaStreamSynchronize", now + 1, 39.01).range(
            "log", now + 40.02, 59.9
        )

    report = report_on(tmp_path, repeated(fill))
    assert [(f.kind, f.where.range, round(f.lost_ns_per_step / MS)) for f in report.findings] == [
        ("host_stall", "log", 60)
    ]


def test_a_gpu_that_does_not_mostly_compute_is_not_called_healthy(tmp_path):
    def fill(trace, now):
        trace.range("data", now, 4).kernel("k", now + 4, 40).all_reduce(now + 44, 9)
        trace.kernel("Memcpy DtoD (Device -> Device)", now + 53, 9, category="gpu_memcpy")
        trace.kernel("k", now + 71, 20).kernel("k", now + 99, 1, launch=now + 72)

    report = report_on(tmp_path, repeated(fill))
    assert report.findings == []
    assert report.verdict.endswith(
        "61% of it. The rest has no single cause: communication 9%, copies 9%, idle 21%."
    )


@pytest.mark.parametrize(
    ("gpu", "kernel", "offered", "withheld"),
    [
        (
            {"name": "Tesla V100", "computeMajor": 7, "computeMinor": 0},
            "sgemm_nn",
            ["fp16"],
            ["bf16", "float32"],
        ),
        (None, "volta_sgemm_128x64_nn", ["fp16"], ["bf16", "float32"]),
        (
            {"name": "NVIDIA A100", "computeMajor": 8, "computeMinor": 0},
            "sgemm_nn",
            ["bf16", "float32"],
            ["fp16"],
        ),
        ({"name": "Tesla P100", "computeMajor": 6, "computeMinor": 0}, "sgemm_nn", [], ["bf16", "autocast"]),
    ],
)
def test_advice_fits_the_gpu(tmp_path, gpu, kernel, offered, withheld):
    trace = repeated(lambda trace, now: trace.kernel(kernel, now, 70).all_reduce(now + 70, 30))
    trace.header["deviceProperties"] = [{"id": 0, **gpu}] if gpu else []
    advice = " ".join(finding.advice for finding in report_on(tmp_path, trace).findings)
    assert [word for word in offered + withheld if word in advice] == offered


@pytest.mark.parametrize(
    ("name", "calls", "advice"),
    [("allreduce", 1, "gradient"), ("allreduce", 20, "tensor parallelism"), ("all_to_all", 1, "one host")],
)
def test_advice_fits_the_communication(tmp_path, name, calls, advice):
    def fill(trace, now):
        for start in range(now, now + 100, 100 // calls):
            stated = {"Collective name": name, "Process Group Name": "0"}
            trace.kernel("k", start, 60 / calls).kernel(
                "ncclDevKernel_Generic", start + 60 / calls, 40 / calls, **stated
            )

    (finding,) = report_on(tmp_path, repeated(fill)).findings
    assert (advice in finding.advice, "gradient" in finding.advice) == (True, advice == "gradient")


@pytest.mark.parametrize("waits", [True, False])
def test_an_unknown_kernel_that_behaves_like_a_collective_is_pointed_out(tmp_path, waits):
    traces = [Kineto(rank) for rank in range(2)]
    for step in range(4):
        for rank, trace in enumerate(traces):
            work = 40 + 50 * rank * waits
            trace.step(step, 100 * step, 100).kernel("my_layer", 100 * step, work)
            trace.kernel("void acme::fast_sum<2>(float*)", 100 * step + work, 100 - work)
    report = report_on(tmp_path, *traces)
    assert report.verdict.startswith("No bottleneck") is not waits
    assert any("`--comm-kernels fast_sum`" in note for note in report.notes) is waits
    named = report_on(tmp_path, *traces, comm_kernels="fast_sum").stragglers
    assert [straggler.rank for straggler in named] == [1] * waits


def test_unclosed_ranges_are_counted(tmp_path):
    trace = repeated(lambda trace, now: trace.kernel("k", now, 100).range("open", now + 1, 5, finished=False))
    assert any(note.startswith("4 unclosed ranges") for note in report_on(tmp_path, trace).notes)
