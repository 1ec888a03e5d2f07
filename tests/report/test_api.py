"""What a notebook or a script calls: `diff`, `load_report` of a list, and the display."""

import html
import json
import re

import pytest

import torchx_prof
from tests.needs import ROOT
from tests.report.inputs import MS, NASTY, data_parallel, write_job
from tests.report.runs import Run
from torchx_prof import BadInput, Job, load_report
from torchx_prof.cli.main import main
from torchx_prof.rundir.atomic import write_json
from torchx_prof.rundir.manifest import new_manifest

VERSIONS = {"torchx_prof": "0.1.0", "torch": "2.6.0", "cuda": "12.4", "nccl": "2.21.5", "nsys": "2026.1"}
GIT = {"commit": "a" * 40, "dirty": False}


def make_run(path, compute=97, command="python train.py --lr 1", git=GIT, versions=VERSIONS, steps="10:15"):
    Run(path, 2).fill(data_parallel(2, 4, compute=lambda rank, step: compute))
    options = {"steps": steps, "out": str(path)}
    write_json(path / "run.json", new_manifest("id", "train", 2, options, versions, command, git))
    return path


@pytest.fixture
def before(tmp_path):
    return make_run(tmp_path / "before")


@pytest.fixture
def after(tmp_path):
    versions = {"torchx_prof": "0.1.0", "torch": "2.7.0", "cuda": "12.4", "nccl": "2.26.2"}
    git = {"commit": "b" * 40, "dirty": True}
    return make_run(tmp_path / "after", 107, "python train.py --lr 2", git, versions, "3:7")


def test_diff_says_which_facts_differ(before, after, capsys):
    result = torchx_prof.diff(before, after)
    assert str(result).splitlines()[3:10] == [
        "The runs differ in:",
        "  command: python train.py --lr 1 -> python train.py --lr 2",
        "  commit: aaaaaaa -> bbbbbbb, with uncommitted changes",
        "  torch: 2.6.0 -> 2.7.0",
        "  NCCL: 2.21.5 -> 2.26.2",
        "  nsys: 2026.1 -> none",
        "  option steps: 10:15 -> 3:7",
    ]
    document = result.to_json()
    assert document["differences"][4] == {"name": "nsys", "before": "2026.1", "after": None}
    assert document["before"]["run"] == load_report(before).to_json()["run"]
    assert (document["before"]["run"]["git"], document["before"]["run"]["versions"]) == (GIT, VERSIONS)
    main(["diff", str(before), str(after)])
    assert capsys.readouterr().out == f"{result}\n"
    main(["diff", str(before), str(after), "--json", "--fail-above=5"])
    assert json.loads(capsys.readouterr().out) == result.to_json(fail_above=5)


def test_equal_facts_are_said_to_be_equal_but_two_dirty_trees_are_not(before, tmp_path):
    text = str(torchx_prof.diff(before, make_run(tmp_path / "same")))
    assert "No difference is on record" in text and "uncommitted" not in text
    dirty = [make_run(tmp_path / name, git=GIT | {"dirty": True}) for name in "ab"]
    assert "Both runs had uncommitted changes to aaaaaaa" in str(torchx_prof.diff(*dirty))


def test_what_was_not_recorded_is_no_difference(before, tmp_path):
    older = make_run(tmp_path / "older", command=None, git=None, versions={"torchx_prof": "0.0.9"})
    assert [row.name for row in torchx_prof.diff(older, before).differences] == ["torchx_prof"]
    loose = write_job(tmp_path / "loose", data_parallel(2, 4))
    result = torchx_prof.diff(loose, before)
    assert (result.differences, result.before.facts, result.to_json()["before"]["run"]) == ([], {}, None)
    assert "No difference" not in str(result)


def test_long_commands_show_only_what_differs_and_stay_text(tmp_path):
    shared = " ".join(f"--flag{n} {n}" for n in range(300))
    runs = [make_run(tmp_path / end, command=f"a.py {shared} --lr {end} {shared} {NASTY}") for end in "12"]
    assert "  command: ... --lr 1 --flag0 ... -> ... --lr 2 --flag0 ...\n" in str(torchx_prof.diff(*runs))
    text = str(torchx_prof.diff(runs[0], make_run(tmp_path / "short")))
    assert text.replace("\n", "").isprintable()


def test_diff_takes_jobs_reports_and_lists(before, after):
    report, traces = load_report(before), sorted(after.glob("attempt-0/window-0/traces/*"))
    for a, b in ((Job(before), str(after)), (report, Job(after)), (report, traces)):
        assert torchx_prof.diff(a, b).step.change_ns == 10 * MS
    assert report.name == "train"
    windows = torchx_prof.diff(report, load_report(before, window=0))
    assert (windows.before.name, windows.after.name) == (str(before), f"{before}, window 0")


def test_diff_refuses_what_it_cannot_read(before, after):
    with pytest.raises(BadInput, match="3 is not a file or a folder"):
        torchx_prof.diff(before, 3)
    with pytest.raises(BadInput, match="window is 7"):
        torchx_prof.diff(Job(before), after, window=7)
    with pytest.raises(BadInput, match="window cannot change the report 'train'"):
        torchx_prof.diff(load_report(before), after, window=0)


def test_load_report_takes_a_list(before):
    folder = ROOT / "tests/data/recordings/torch-straggler"
    files = sorted(folder.glob("rank*"))
    whole = load_report(*files).to_json()
    assert [rank["rank"] for rank in whole["ranks"]] == [0, 1]
    for given in (files, tuple(map(str, files)), iter(files)):
        assert load_report(given).to_json() == whole
    assert load_report([before]).facts["torch"] == "2.6.0"
    with pytest.raises(BadInput, match="nothing to report on"):
        load_report([])


def test_a_report_and_a_diff_display_as_their_pages(before, after, tmp_path):
    report, result, page = load_report(before), torchx_prof.diff(before, after), tmp_path / "page.html"
    for shown in (report, result):
        shown.write_html(page)
        framed = html.unescape(re.search(r'srcdoc="([^"]*)"', shown._repr_html_())[1])
        assert framed == page.read_text() and "train.py --lr 1" in framed
    assert main(["diff", str(before), str(after), "--html", str(tmp_path / "cli.html")]) == 0
    assert (tmp_path / "cli.html").read_text() == page.read_text()
