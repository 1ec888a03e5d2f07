import math
import re
import sys

import pytest

from tests.needs import ROOT
from tests.report.inputs import Kineto, data_parallel
from tests.report.runs import Run
from tests.support.runs import run
from torchx_prof import load_report

DATA = ROOT / "tests/data"
INPUTS = [*sorted(DATA.glob("recordings/*/")), DATA / "runs/format-1"]
PAGE = (ROOT / "docs/runs.md").read_text()


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: path.name)
def test_every_metric_is_a_finite_float_with_a_documented_name_that_trackers_take(path):
    documented = [re.sub("[A-Z]+", "[a-z]+", name) for name in re.findall(r"`(\w+)`", PAGE)]
    metrics = load_report(path).metrics()
    assert metrics["ranks"] >= 1
    for name, value in metrics.items():
        assert re.fullmatch(r"[a-z_]+", name) and re.fullmatch("|".join(documented), name)
        assert type(value) is float and math.isfinite(value)


def test_the_metrics_are_the_figures_of_the_json():
    report = load_report(DATA / "recordings/nsys-straggler", model_flops=1e12, peak_tflops=100)
    metrics, document = report.metrics(), report.to_json()
    job, largest = document["job"], max(document["collectives"], key=lambda row: row["bytes"])
    for name in ("step", "mean_step", "compute", "exposed_comm", "exposed_memory", "idle"):
        assert metrics[f"{name}_ms"] == job[f"{name}_ns"] / 1e6
    assert metrics["straggler_delay_ms"] == document["stragglers"][0]["delay_ns_per_step"] / 1e6
    assert metrics["best_saving_ms"] == document["findings"][0]["saves_ns_per_step"] / 1e6
    assert metrics["mfu_pct"] == job["compute"]["utilisation_pct"]
    assert metrics["allreduce_bus_gbps"] == largest["bus_gbps"]
    assert round(metrics["sm_active_pct"], 2) == document["ranks"][0]["gpu_metrics"][0]["sm_active_pct"]
    assert (metrics["stragglers"], metrics["complete"], metrics["hung"]) == (1, 1, 0)


def test_a_mended_run_keeps_its_keys(tmp_path):
    late = data_parallel(2, 6, compute=lambda rank, step: 60 + 30 * rank)
    runs = [Run(tmp_path / "late", 2).fill(late), Run(tmp_path / "mended", 2).fill(data_parallel(2, 6))]
    before, after = (load_report(each.path).metrics() for each in runs)
    assert before.keys() == after.keys()
    assert (before["straggler_delay_ms"], after["straggler_delay_ms"]) == (30, 0)


def test_what_is_unknown_is_left_out_and_not_zero(tmp_path):
    metrics = load_report(Kineto().kernel("k", 0, 1).write(tmp_path / "no-steps.json")).metrics()
    assert not {"step_ms", "idle_ms", "stragglers", "mfu_pct"} & metrics.keys()
    assert "idle_ms" not in load_report(DATA / "runs/format-1").metrics()


@pytest.mark.slow
def test_the_manuals_lines_reach_a_real_tensorboard_event_file(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (block,) = (
        code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "SummaryWriter" in code
    )
    (tmp_path / "prof-runs").mkdir()
    (tmp_path / "prof-runs/my-run").symlink_to(DATA / "recordings/torch-straggler")
    run(sys.executable, "-c", block, cwd=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard/my-run")).Reload()
    written = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    metrics = load_report(tmp_path / "prof-runs/my-run").metrics()
    assert written == pytest.approx({f"profile/{name}": value for name, value in metrics.items()})
    assert written["profile/stragglers"] == 1
