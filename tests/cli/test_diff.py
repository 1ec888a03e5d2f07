import json

import pytest

import torchx_prof
from tests.report.inputs import MS, NASTY, Kineto, data_parallel, write_job
from torchx_prof.cli.main import main


@pytest.fixture
def runs(tmp_path):
    """The second run is longer, and its steps take 110 ms in place of 100."""
    before = write_job(tmp_path / "a/traces", data_parallel(2, 4, compute=lambda rank, step: 97))
    slower = data_parallel(2, 9, compute=lambda rank, step: 107)
    for step in range(9):
        slower[0].kernel(NASTY, 110 * step + 5, 3, stream=8)
    return str(before), str(write_job(tmp_path / "b/traces", slower))


def test_json_tells_what_changed_per_step_and_kernel(runs, capsys):
    assert main(["diff", *runs, "--json"]) == 0
    diff = json.loads(capsys.readouterr().out)
    assert (diff["step"]["change_ns"], diff["step"]["change_pct"], diff["failed"]) == (10 * MS, 10, False)
    assert [row["change_ns"] for row in diff["breakdown"]] == [10 * MS, 0, 0, 0]
    kernels = [(row["name"], row["before_ns"], row["after_ns"]) for row in diff["averages"]["kernels"]]
    assert kernels[:2] == [("matmul", 97 * MS, 107 * MS), (NASTY, None, 3 * MS)]
    assert (diff["before"]["name"], diff["after"]["name"]) == runs


def test_text_starts_with_the_change(runs, capsys):
    main(["diff", *runs])
    out = capsys.readouterr().out
    assert out.startswith("A step is 10.0% longer: 100 ms before, 110 ms after.")
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("limit", "order", "code"), [("9.9", 1, 1), ("10", 1, 0), ("5%", 1, 1), ("0", -1, 0)]
)
def test_fail_above(runs, limit, order, code):
    assert main(["diff", *runs[::order], "--fail-above", limit]) == code


@pytest.mark.parametrize("limit", ["nan", "-1", "fast", "inf", ""])
def test_a_limit_that_is_no_percentage_is_refused(runs, capsys, limit):
    assert main(["diff", *runs, f"--fail-above={limit}"]) == 2
    assert f"--fail-above is {limit!r}" in capsys.readouterr().err


def test_an_incomplete_run_does_not_pass(runs, tmp_path, capsys):
    (tmp_path / "b/traces/rank2.json").touch()
    assert main(["diff", *runs, "--fail-above", "50"]) == 1
    assert "is incomplete" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trace", "message"), [(Kineto(), "no events"), (Kineto().kernel("k", 0, 1), "no step marks")]
)
def test_runs_that_cannot_be_compared_are_refused(runs, tmp_path, capsys, trace, message):
    assert main(["diff", runs[0], str(trace.write(tmp_path / "other.json"))]) == 2
    assert message in capsys.readouterr().err


def test_phases_are_compared_and_a_share_is_rounded_once(tmp_path):
    before, after = (
        write_job(
            tmp_path / str(ms), data_parallel(1, data=lambda rank, step, ms=ms: ms, compute=lambda *_: 88)
        )
        for ms in (10, 8.5464)
    )
    change = torchx_prof.diff(before, after)
    assert [(row["name"], row["change_ns"]) for row in change.to_json()["phases"][:1]] == [
        ("data", -1_453_600)
    ]
    lines = [line.split() for line in str(change).splitlines()]
    assert "1.5%" in lines[0] and next(line for line in lines if line[:1] == ["step"])[-1] == "-1.5%"
    assert ["data", "10.0", "ms", "8.55", "ms", "-1.45", "ms", "-14.5%"] in lines
