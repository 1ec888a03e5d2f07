import contextlib
import csv
import io
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.inputs import RECORDINGS, rows
from tests.support.by_hand import record_by_hand
from torchx_prof.analysis.findings import hardware
from torchx_prof.nsys.program import export_sqlite
from torchx_prof.report.api import load_report
from torchx_prof.traces.model import Unreadable
from torchx_prof.traces.nsys import read_nsys

STEPS = """
import os, time
from torchx_prof.agent.backends.nvtx import Nvtx

nvtx = Nvtx(os.environ["NVTX_INJECTION64_PATH"])
window = nvtx.start_registered({name!r}, {domain!r})
for step in range(3):
    mark = nvtx.start(b"step %d" % step)
    nvtx.push(b"data")
    time.sleep(0.002)
    nvtx.pop()
    nvtx.end(mark)
nvtx.start(b"step 3")
nvtx.push(b"never popped")
nvtx.end_registered(window)
"""


@pytest.fixture(scope="module")
def original(nsys, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "rank0.sqlite"
    export_sqlite(nsys, RECORDINGS / "nsys-straggler/rank0.nsys-rep", path)
    return path


@pytest.fixture
def export(original, tmp_path):
    return shutil.copy(original, tmp_path / "a ?#%20.sqlite")


def alter(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def record(nsys, tmp_path, *command):
    from torchx_prof.notation import CAPTURE_DOMAIN, CAPTURE_RANGE

    (tmp_path / "steps.py").write_text(STEPS.format(name=CAPTURE_RANGE, domain=CAPTURE_DOMAIN))
    return load_report(record_by_hand(nsys, tmp_path, "--trace=nvtx", *command), nsys=nsys)


@pytest.mark.parametrize("version", ["nsys", "old_nsys"])
def test_a_fresh_recording_loses_its_unfinished_ranges_and_our_window(version, request, tmp_path):
    (rank,) = record(request.getfixturevalue(version), tmp_path, sys.executable, "steps.py").ranks
    assert (rank.status, rank.device) == ("complete", None)
    assert [step.step for step in rank.steps] == [0, 1, 2]
    assert [(row.name, row.count) for row in rank.averages["ranges"]] == [("data", 3)]


@pytest.mark.parametrize(
    ("end", "has_ended"),
    [
        ("duration - 1", True),
        ("NULL", False),
        ("duration", False),  # nsys 2024.1
        ("duration + 141000000", False),  # nsys 2024.1 on a busy machine
        ("startTime + 5000000", False),  # nsys 2026.1, on the host's clock
    ],
)
def test_a_range_has_ended_only_if_it_did_so_before_the_session(export, end, has_ended):
    alter(export, f"UPDATE NVTX_EVENTS SET end = (SELECT {end} FROM ANALYSIS_DETAILS) WHERE text = 'step 10'")
    assert [step.step for step in load_report(export).ranks[0].steps] == [6, 7, 8, 9] + [10] * has_ended


def test_a_launchers_processes_become_ranks(nsys, tmp_path):
    report = record(nsys, tmp_path, "sh", "-c", '"$0" steps.py & "$0" steps.py; wait', sys.executable)
    assert [(rank.rank, len(rank.steps)) for rank in report.ranks] == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("summary", "table"), [("cuda_gpu_kern_sum", "kernels"), ("cuda_api_sum", "cuda_calls")]
)
def test_averages_equal_nsys_stats(nsys, original, summary, table):
    command = [nsys, "stats", "--quiet", "--format=csv", f"--report={summary}", original]
    _, *lines = csv.reader(io.StringIO(subprocess.check_output(command, text=True).strip()))
    # nsys leaves some version suffixes on the names of calls.
    theirs = {
        re.sub(r"_v\d{5}$", "", line[-1]): tuple(int(line[column]) for column in (1, 2, 5, 6))
        for line in lines
    }
    ours = rows(load_report(original).ranks[0], table)
    assert {name: (row.total_ns, row.count, row.min_ns, row.max_ns) for name, row in ours.items()} == theirs


def test_metrics_equal_the_databases_means(original):
    (metrics,) = load_report(original).ranks[0].gpu_metrics
    with contextlib.closing(sqlite3.connect(original)) as database:
        query = "SELECT metricName, avg(value) FROM GPU_METRICS JOIN TARGET_INFO_GPU_METRICS USING (metricId)"
        means = dict(database.execute(f"{query} GROUP BY 1"))
    assert (metrics["device"], metrics["source"]) == (0, "nsys")
    assert metrics["sm_active_pct"] == pytest.approx(means["SMs Active [Throughput %]"], abs=0.01)
    assert metrics["tensor_active_pct"] == pytest.approx(means["Tensor Active [Throughput %]"], abs=0.01)
    assert metrics["sm_clock_mhz"] == pytest.approx(means["GPC Clock Frequency [MHz]"] / 1e6, abs=0.01)
    # The recording's GPU had no NVLink.
    assert not [name for name in metrics if "nvlink" in name]


def test_nvlink_traffic_is_the_user_data_of_requests_and_responses(export, nsys):
    """The recording gains the metrics that nsys's own set for Hopper names, each with a value of its own."""
    config = (Path(nsys).parent / "GpuMetrics/gh100.config").read_text()
    names = sorted(set(re.findall(r"name: (NVLink .* Data)", config)))
    assert len(names) == 8
    for number, name in enumerate(names):
        changes = {"TARGET_INFO_GPU_METRICS": f"metricName = '{name} [Throughput %]'"}
        for table, change in (changes | {"GPU_METRICS": f"value = {number + 1}"}).items():
            alter(
                export,
                f"CREATE TEMP TABLE added AS SELECT * FROM {table} WHERE metricId = 3;"
                f"UPDATE added SET metricId = {100 + number}, {change};"
                f"INSERT INTO {table} SELECT * FROM added;",
            )
    (metrics,) = load_report(export).ranks[0].gpu_metrics
    assert (metrics["nvlink_rx_pct"], metrics["nvlink_tx_pct"]) == (2 + 4, 6 + 8)
    assert metrics["sm_active_pct"] == pytest.approx(4.62, abs=0.01)


def test_only_the_rank_is_taken_from_the_environment(export):
    change = "UPDATE META_DATA_CAPTURE SET value = '{}' WHERE value LIKE '{}';".format
    alter(export, change('RANK="5"', "RANK=%") + change('TOKEN="hunter2"', "HOME=%"))
    report = load_report(export)
    assert (report.ranks[0].rank, report.ranks[0].host) == (5, "node0")
    assert b"hunter2" not in report.json_bytes()


@pytest.mark.parametrize(
    "table",
    ["NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME", "GPU_METRICS", "ANALYSIS_DETAILS", "META_DATA_CAPTURE"],
)
def test_an_absent_table_costs_only_its_own_figures(export, table):
    alter(export, f"DROP TABLE {table}")
    (rank,) = load_report(export).ranks
    assert (rank.status, rank.kernel_count, rank.compute_ns) == ("complete", 3125, 15347719)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("UPDATE META_DATA_EXPORT SET value = '4' WHERE name LIKE '%MAJOR'", "schema 4.*upgrade"),
        ("DROP TABLE META_DATA_EXPORT; DROP TABLE StringIds", "not one that `nsys export` wrote"),
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET streamId = 'x' WHERE rowid = 9", "streamId"),
    ],
)
def test_other_databases_are_refused(export, script, reason):
    alter(export, script)
    with pytest.raises(Unreadable, match=reason):
        read_nsys(export)


def test_a_truncated_export_is_refused(export):
    export.write_bytes(export.read_bytes()[:1_000_000])
    with pytest.raises(Unreadable, match="cut short"):
        read_nsys(export)


def calls(rank, table, name):
    return next(row["count"] for row in rank["averages"][table] if row["name"] == name)


def test_the_steps_around_a_window_are_left_out(export):
    """As if our agent had captured steps 7 to 9 of this GPU recording, with a step to each side."""
    whole = load_report(export).to_json()["ranks"][0]
    alter(
        export,
        "DELETE FROM NVTX_EVENTS WHERE text IN ('step 6', 'step 10');"
        "INSERT INTO NVTX_EVENTS (start, eventType, text, globalTid, domainId) "
        "SELECT 0, 75, 'torchx_prof', max(globalTid), 9 FROM NVTX_EVENTS",
    )
    rank = load_report(export).to_json()["ranks"][0]
    assert [step["step"] for step in rank["steps"]] == [7, 8, 9]
    assert rank["kernel_count"] * 5 == whole["kernel_count"] * 3
    for row in (("ranges", "data"), ("ranges", "backward"), ("cuda_calls", "cudaLaunchKernel")):
        assert calls(rank, *row) * 5 == calls(whole, *row) * 3
    # At 2 kHz.
    seconds = sum(step["duration_ns"] for step in rank["steps"]) / 1e9
    assert rank["gpu_metrics"][0]["samples"] == pytest.approx(2000 * seconds, rel=0.05)


@pytest.mark.parametrize("sampled_gpu_is_ours", [True, False])
def test_metrics_belong_to_the_gpu_with_their_pci_address(export, sampled_gpu_is_ours):
    """nsys calls the process's CUDA device 0 its GPU 3, and sampled that one or its own GPU 0."""
    alter(
        export,
        "UPDATE TARGET_INFO_CUDA_DEVICE SET gpuId = 3;"
        "CREATE TEMP TABLE gpu AS SELECT * FROM TARGET_INFO_GPU;"
        "UPDATE gpu SET id = 3, busLocation = '0000:3b:00.0'; INSERT INTO TARGET_INFO_GPU SELECT * FROM gpu;"
        + "".join(
            f"UPDATE {table} SET typeId = typeId + {3 * sampled_gpu_is_ours};"
            for table in ("GPU_METRICS", "TARGET_INFO_GPU_METRICS")
        ),
    )
    report = load_report(export)
    (entry,) = report.to_json()["ranks"][0]["gpu_metrics"]
    assert (entry["device"], entry["pci"]) == (
        (0, "0000:3b:00.0") if sampled_gpu_is_ours else (1, "0000:00:06.0")
    )
    assert (0 in hardware.metrics_by_rank(report.job)) == sampled_gpu_is_ours
