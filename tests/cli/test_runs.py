import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.report.inputs import MS, NASTY, data_parallel
from tests.report.runs import Run
from tests.support.runs import run
from torchx_prof import load_report
from torchx_prof.cli.main import main
from torchx_prof.rundir import outcome
from torchx_prof.rundir.atomic import write_json
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.headline import Headline, write_headline
from torchx_prof.rundir.manifest import new_manifest

OLD_RUN = ROOT / "tests/data/runs/format-1"
HEADLINE = Headline(12 * MS, "All is well.")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # So that no real Slurm is asked anything.
    monkeypatch.setenv("PATH", str(tmp_path))


def make_run(folder, day=1, code=0, headline=HEADLINE, ranks=2, **fields):
    """Only its small files."""
    manifest = new_manifest("id", "train", ranks, {}, {}, "a.py", {"commit": "abcdef12" * 5, "dirty": False})
    made = RunDir(f"prof-runs/{folder}")
    write_json(made.manifest_path, manifest | {"created": f"2026-03-{day:02}T12:00:00Z", **fields})
    write_json(made.job_path, {"scheduler": "slurm", "id": "7"})
    if code is not None:
        outcome.record_end(made.attempt(), code)
    if headline:
        write_headline(made.attempt(), headline)
    return made


def listed(capsys, *words):
    assert main(["runs", *map(str, words), "--json"]) == 0
    return {Path(entry["path"]).name: entry for entry in json.loads(capsys.readouterr().out)["runs"]}


def test_each_run_has_a_row_and_the_newest_comes_first(capsys):
    make_run("a", day=1)
    make_run("sweep/b", day=9, code=3, git={"commit": "1234567890", "dirty": True}, name=NASTY)
    assert main(["runs"]) == 0
    out = capsys.readouterr().out
    headings, newer, older, legend = out.splitlines()
    assert headings.split() == ["Date", "Name", "Ranks", "Commit", "State", "Step", "Folder", "Verdict"]
    assert older.startswith("2026-03-0")
    assert " ".join(older.split()[2:]) == "train 2 abcdef1 SUCCEEDED 12.0 ms prof-runs/a All is well."
    assert "1234567+  FAILED" in newer and "uncommitted" in legend
    assert out.replace("\n", "").isprintable()
    assert listed(capsys, "prof-runs/a") == {
        "a": {
            **{"path": "prof-runs/a", "name": "train", "created": "2026-03-01T12:00:00Z", "world_size": 2},
            **{"commit": "abcdef12" * 5, "dirty": False, "state": "SUCCEEDED", "hung": False},
            **{"step_ns": 12 * MS, "verdict": "All is well.", "command": "a.py"},
        }
    }


@pytest.mark.parametrize(("columns", "lines"), [(80, 3), (160, 2)])
def test_a_terminals_lines_fit(capsys, monkeypatch, columns, lines):
    make_run("a", headline=Headline(MS, "word " * 100))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(columns))
    main(["runs"])
    shown = capsys.readouterr().out.splitlines()
    assert len(shown) == lines and max(map(len, shown)) == columns and "word word" in shown[-1]


def test_states_come_from_the_files_where_slurm_does_not_answer(capsys):
    cancelled = make_run("cancelled", code=143)
    outcome.record_failure(cancelled.attempt(), outcome.Failure(0, 143, 1, "TERM", interrupted=True))
    make_run("unended", code=None)
    stale = make_run("stale", code=1, headline=Headline(MS, "It was fine then.", running=True))
    outcome.record_failure(stale.attempt(), outcome.Failure(1, 1, 1, "rank 1 died", interrupted=False))
    runs = listed(capsys)
    states = {name: entry["state"] for name, entry in runs.items()}
    assert states == {"cancelled": "CANCELLED", "unended": "UNKNOWN", "stale": "FAILED"}
    assert runs["stale"]["verdict"] == "The job ended early: rank 1 died."


@pytest.mark.parametrize("name", ["run.json", "job.json", "attempt-0/end.json", "attempt-0/headline.json"])
@pytest.mark.parametrize("content", ["", "[]", '{"format": 9}', '{"id": 3, "format": 1, "verdict": 3}', None])
def test_a_damaged_run_gets_a_row(capsys, name, content):
    make_run("good")
    path = shutil.copytree(OLD_RUN, Path("prof-runs/bad")) / name
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_text(content)
    runs = listed(capsys)
    assert runs.keys() == {"good", "bad"} and runs["good"]["verdict"] == "All is well."
    assert runs["bad"]["verdict"] and (name != "run.json" or runs["bad"]["state"] == "DAMAGED")
    assert main(["runs"]) == 0


def test_an_older_run_gets_the_verdict_of_its_report(capsys):
    entry, report = listed(capsys, OLD_RUN.parent)["format-1"], load_report(OLD_RUN)
    assert (entry["state"], entry["commit"]) == ("SUCCEEDED", None)
    assert (entry["step_ns"], entry["verdict"]) == (report.step_ns, report.verdict)


def test_traces_are_never_read(capsys, tmp_path):
    made = Run(tmp_path / "run", 1)
    made.rank(0, made.window(0, data_parallel(1, 4)[0], summary=False))
    assert main(["runs"]) == 0
    assert "use `torchx-prof report FOLDER`" in capsys.readouterr().out
    assert listed(capsys)["run"]["verdict"] is None


def test_many_large_runs_are_listed_quickly_and_without_numpy():
    for number in range(200):
        make_run(number, ranks=65_536, code=number % 2, headline=HEADLINE if number % 3 else None)
    script = (
        "from torchx_prof.cli.main import *; main(['runs', 'prof-runs/1']); assert 'numpy' not in sys.modules"
    )
    run(sys.executable, "-c", script)
    began = time.process_time()
    assert main(["runs"]) == 0
    assert time.process_time() - began < 5


def test_other_folders_are_passed_over(capsys):
    write_json(Path("other/run.json"), {"status": "of another tool"})
    Path("loop").symlink_to("loop")
    assert main(["runs"]) == 0
    assert capsys.readouterr().out == f"There is no run in {Path.cwd()}.\n"
    assert listed(capsys) == {}


@pytest.mark.parametrize("folder", ["nowhere", "", __file__])
def test_what_is_no_folder_is_refused(capsys, folder):
    assert main(["runs", folder]) == 2
    assert f"{folder!r} cannot be listed" in capsys.readouterr().err
