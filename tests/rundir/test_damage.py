"""A damaged run folder gets a message, and never a traceback."""

import json
import shutil

import pytest

from tests.needs import ROOT
from torchx_prof.cli.main import main

FILES = ["run.json", "attempt-0/status/rank0.json", "attempt-0/failure.json", "attempt-0/end.json"]
FAILURE = {"rank": 0, "exit_code": 1, "time_ns": 1, "cause": "x", "interrupted": False}
ODD_VALUES = [None, "x", -1, 1e400, 10**12, [[]], [None], {"a": []}, True]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/data/runs/format-1", tmp_path / "run")


def said(capsys, *words):
    code = main(list(map(str, words)))
    return code, "".join(capsys.readouterr())


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "content",
    ["", '{"rank": 0, "form', "[]", '{"a": 1}', "[" * 100_000, "loop", "folder"],
    ids=lambda text: text[:8],
)
def test_a_file_that_cannot_be_read_is_named(run, capsys, name, content):
    (path := run / name).unlink(missing_ok=True)
    {"loop": lambda: path.symlink_to(path.name), "folder": path.mkdir}.get(
        content, lambda: path.write_text(content)
    )()
    code, text = said(capsys, "status", run)
    assert code and ("its status file cannot be read" if "status" in name else str(path)) in text
    assert said(capsys, "report", run)[0] == (2 if name == "run.json" else 1)


def variants(value):
    """`value` with one part of it replaced, for every part."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key in value:
            yield from ({**value, key: variant} for variant in variants(value[key]))
    elif isinstance(value, list) and value:
        yield from ([variant, *value[1:]] for variant in variants(value[0]))


@pytest.mark.parametrize("name", [*FILES, "job.json"])
def test_no_value_of_the_wrong_kind_raises(run, capsys, name):
    absent = {"job.json": {"scheduler": "local_cwd", "id": "a", "host": "x", "processes": ["1:1"]}}
    path = run / name
    whole = json.loads(path.read_text()) if path.exists() else absent.get(name, FAILURE)
    whole.pop("options", None)
    for variant in variants(whole):
        path.write_text(json.dumps(variant))
        for command in ("status", "report") if name in FILES[:2] else ("status",):
            code, text = said(capsys, command, run, "--json")
            assert code in (1, 2) and text, variant


@pytest.mark.parametrize("command", ["status", "report", "timeline"])
@pytest.mark.parametrize("name", ["loop", "traces"])
def test_a_symlink_loop_gets_a_message(tmp_path, capsys, command, name):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces" / "rank0.json").symlink_to("rank0.json")
    output = ["--output", tmp_path / "out.json"] if command == "timeline" else []
    code, text = said(capsys, command, tmp_path / name, *output)
    assert code and "torchx-prof: error:" in text
