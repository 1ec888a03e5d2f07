"""Each made-up job has one fault, so each must give one finding, with the time that was built into it."""

import pytest

from tests.report.inputs import MS, Kineto, repeated, report_on
from tests.report.runs import Run
from torchx_prof.report.api import load_report


def healthy(trace, now):
    trace.kernel("nvjet_tst_192x192", now + 1, 98)


def marked_input(trace, now):
    trace.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", now, 30).kernel(
        "k", now + 30, 70
    )


def unmarked_input(trace, now):
    trace.kernel("k", now + 30, 70)


def hidden_input(trace, now):
    trace.range("data", now, 30).kernel("k", now, 100)


def launch_bound(trace, now):
    for n in range(200):
        trace.kernel("k", now + n / 2, 0.1)


def queued_gaps(trace, now):
    for n in range(200):
        trace.kernel("k", now + n / 2, 0.4, launch=now)


def host_stall(trace, now):
    trace.kernel("k", now, 40).kernel("k", now + 65, 35)


def exposed(trace, now):
    trace.kernel("k", now, 70).all_reduce(now + 50, 50, stream=9)


def overlapped(trace, now):
    trace.kernel("k", now, 100).all_reduce(now + 50, 50, stream=9)


def synchronising(trace, now):
    for n in range(10):
        trace.kernel("k", now + 10 * n, 9).call("cudaStreamSynchronize", now + 10 * n + 1, 8.01)


def pageable(trace, now):
    trace.kernel("k", now, 88).kernel("Memcpy HtoD (Pageable -> Device)", now + 88, 12, category="gpu_memcpy")


def fp32(trace, now):
    trace.kernel("ampere_sgemm_128x64_nn", now, 60).kernel("relu", now + 60, 40)


def found(report):
    return [(finding.kind, round(finding.lost_ns_per_step / MS)) for finding in report.findings]


@pytest.mark.parametrize(
    ("fill", "kind", "lost"),
    [
        (marked_input, "input_stall", 30),
        (unmarked_input, "input_stall", 30),
        (launch_bound, "launch_bound", 80),
        (host_stall, "host_stall", 25),
        (exposed, "exposed_communication", 30),
        (synchronising, "synchronisation", 10),
        (pageable, "pageable_copies", 12),
        (fp32, "idle_tensor_cores", 60),
    ],
)
def test_a_fault_is_found_with_its_cost(tmp_path, fill, kind, lost):
    report = report_on(tmp_path, repeated(fill))
    assert found(report) == [(kind, lost)]
    assert f"{lost}.0 ms a step ({lost}%)" in report.verdict
    assert report.findings[0].advice


@pytest.mark.parametrize("fill", [healthy, hidden_input, overlapped, queued_gaps])
def test_what_costs_nothing_is_no_finding(tmp_path, fill):
    report = report_on(tmp_path, repeated(fill))
    assert (found(report), report.verdict.startswith("No bottleneck")) == ([], True)


def test_idle_time_without_a_cause_is_not_called_healthy(tmp_path):
    report = report_on(tmp_path, repeated(lambda trace, now: trace.kernel("k", now + 60, 40, launch=now)))
    assert "idles for 60%" in report.verdict


def test_findings_are_ranked_by_time_lost(tmp_path):
    def fill(trace, now):
        trace.range("data", now, 20).kernel("k", now + 20, 30).all_reduce(now + 50, 50)

    assert found(report_on(tmp_path, repeated(fill))) == [("exposed_communication", 50), ("input_stall", 20)]


def test_a_trace_without_steps_is_judged_whole(tmp_path):
    report = report_on(tmp_path, Kineto().kernel("k", 0, 50).all_reduce(50, 50))
    assert "50.0 ms in all (50%)" in report.verdict
    assert (report.ranks[0].steps, report.step_ns) == ([], None)


@pytest.mark.parametrize(
    ("columns", "findings"),
    [
        ({"sm_active_pct": [90, None], "tensor_active_pct": [1, 1]}, [("idle_tensor_cores", 98)]),
        ({"sm_active_pct": [90, 90], "tensor_active_pct": [50, 50]}, []),
        ({"sm_clock_mhz": [2000, 1000], "throttle_reasons": [0, 0x4]}, [("throttling", 24)]),
        ({"sm_clock_mhz": [2000, 1000], "throttle_reasons": [0x1, 0x2]}, []),
        ({"sm_clock_mhz": [2000, 1000], "sm_active_pct": [90, 90]}, [("throttling", 24)]),
        ({"sm_clock_mhz": [2000, 1000], "sm_active_pct": [5, 5]}, []),
    ],
)
def test_findings_from_gpu_metrics(tmp_path, columns, findings):
    assert found(load_report(Run(tmp_path, 1).with_nvml(repeated(healthy), **columns).path)) == findings
