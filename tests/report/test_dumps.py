"""Anybody's Flight Recorder dumps."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

from tests.analysis.simulated_hang import SimulatedHang
from tests.report.inputs import shared
from tests.support.runs import source_line
from torchx_prof import BadInput, load_report
from torchx_prof.cli.main import main

HUNG = SimulatedHang(2, 2, 4, {9: ("host", 0.55)})
GLOO_JOB = """
import os, pathlib, sys, time, torch, torch.distributed as dist
native = torch._C._distributed_c10d

def dump(name):
    for form, content in (("pickle", native._dump_fr_trace()), ("json", native._dump_fr_trace_json())):
        os.makedirs(f"{name}-{form}", exist_ok=True)
        pathlib.Path(f"{name}-{form}/trace_{rank}").write_bytes(content)

def wait_until(condition):
    while not condition():
        time.sleep(0.02)

def all_have_ended():
    return b'"retired":false' not in native._dump_fr_trace_json()

rank = next((number for number in (1, 2) if not os.fork()), 0)
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
own = dist.new_group()
dist.all_reduce(torch.ones(3), group=own)
dist.barrier()
wait_until(all_have_ended)
dump("healthy")
if rank != 1:
    work = dist.all_reduce(torch.ones(3), group=own, async_op=True)
dump("waiting")
wait_until(lambda: len(os.listdir("waiting-json")) == 3)
# The others' call fails as rank 1 exits.
wait_until(all_have_ended)
dump("failed")
if rank == 0:
    os.wait(), os.wait()
os._exit(0)
"""


def written(folder, job=HUNG, name="nccl_trace_rank_{}", encode=pickle.dumps):
    for rank in range(job.size):
        (path := folder / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(job.dump(rank)))
    return folder


@pytest.mark.parametrize(("name", "kind"), [("gpu-error", "behind"), ("gil-held", "absent")])
def test_the_public_dumps_name_ranks_9_and_14_and_no_other_in_one_sentence(name, kind):
    report = load_report(shared(f"public-traces/nvrx/{name}")).to_json()
    assert (report["hang"]["ranks"], report["hang"]["kind"]) == ([9, 14], kind)
    assert re.findall(r"(?<![#\d])\d+", report["verdict"]) == ["9", "14"] and ". " not in report["verdict"]
    assert "`all_to_all`" in report["verdict"] and "EXPERT_MODEL_PARALLEL_GROUP" in report["verdict"]
    assert [finding["ranks"] for finding in report["findings"]] == [[9, 14]]


@pytest.mark.parametrize("name", ["gpu-error", "gil-held"])
@pytest.mark.parametrize("damage", [None, b"", b"\x80\x02}("])
@pytest.mark.parametrize("rank", [3, 9])
def test_a_missing_dump_is_evidence_only_against_a_rank_that_is_waited_for(tmp_path, name, damage, rank):
    shutil.copytree(shared(f"public-traces/nvrx/{name}"), folder := tmp_path / name)
    folder.chmod(0o700)
    (folder / f"_dump_{rank}").unlink()
    if damage is not None:
        (folder / f"_dump_{rank}").write_bytes(damage)
    report = load_report(folder)
    assert report.hang.ranks == [9, 14] and not report.complete
    assert report.ranks[rank].status == {None: "missing", b"": "empty"}.get(damage, "unreadable")


def test_a_few_dumps_of_a_large_job_blame_none_of_the_missing(tmp_path):
    report = load_report(written(tmp_path) / "nccl_trace_rank_8", tmp_path / "nccl_trace_rank_10")
    assert report.hang.ranks == [] and "no evidence from 14 of the 16 ranks" in report.verdict


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("_dump_{}", lambda dump: pickle.dumps(dump, 2)),
        ("job77.rank{}.v2.pkl", pickle.dumps),
        ("{}/flight.json", lambda dump: json.dumps(dump, sort_keys=True).encode()),
        ("rank_{}.json", lambda dump: json.dumps(dump, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        ("trace {}.JSON", lambda dump: json.dumps(dump).encode("utf-16")),
    ],
)
def test_dumps_read_the_same_however_they_are_named_and_saved(tmp_path, name, encode):
    (tmp_path / "notes.txt").write_text("pg_config")
    assert load_report(written(tmp_path, name=name, encode=encode)).hang.ranks == [9]


def test_counters_alone_still_name_the_rank(tmp_path):
    def without_entries(dump):
        return pickle.dumps({key: value for key, value in dump.items() if key != "entries"})

    job = SimulatedHang(1, 2, 4, {5: ("host", 0.55)})
    assert load_report(written(tmp_path, job, encode=without_entries)).hang.ranks == [5]


def test_a_healthy_jobs_dumps_get_no_hang(tmp_path):
    report = load_report(written(tmp_path, SimulatedHang(2, 2, 2, batched=True)))
    assert (report.hang, report.findings) == (None, []) and report.verdict.startswith(
        "The dumps show no hang"
    )


def test_a_pickle_is_never_run(tmp_path, capsys):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    evil = pickle.dumps({"pg_config": {}, "entries": [Command()]})
    (written(tmp_path / "dumps") / "nccl_trace_rank_2").write_bytes(evil)
    assert "posix.mkdir, and a dump holds only plain data" in load_report(tmp_path / "dumps").ranks[2].reason
    assert main(["report", str(tmp_path / "dumps" / "nccl_trace_rank_2")]) == 2
    assert "plain data" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_dumps_that_give_no_rank_or_the_same_one_are_refused(tmp_path):
    with pytest.raises(BadInput, match="are both dumps of rank 0"):
        load_report(written(tmp_path / "first"), written(tmp_path / "second"))
    (tmp_path / "loose").mkdir()
    (tmp_path / "first/nccl_trace_rank_0").rename(tmp_path / "loose/trace")
    with pytest.raises(BadInput, match="End each name with its rank"):
        load_report(tmp_path / "loose")


def test_a_groups_name_stays_text_and_no_torch_is_needed(tmp_path):
    def renamed(dump):
        return json.dumps(dump).replace("TENSOR", "<img src=x>\\u001b[2J").encode()

    check = "import sys; sys.modules['torch'] = None; from torchx_prof.cli.main import main; sys.exit(main())"
    words = ["report", written(tmp_path / "dumps", encode=renamed), "--html", tmp_path / "page.html"]
    done = subprocess.run([sys.executable, "-c", check, *words], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("The job hangs: rank 9 ") and "<img src=x>\\x1b[2J" in done.stdout
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page and "Rank 9: in no call" in page


@pytest.mark.slow
def test_real_dumps_of_gloo_while_it_waits_and_after_it_has_failed(tmp_path):
    (tmp_path / "job.py").write_text(GLOO_JOB)
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=400)
    for form in ("pickle", "json"):
        assert load_report(tmp_path / f"healthy-{form}").hang is None
        assert [load_report(tmp_path / f"{name}-{form}").hang.ranks for name in ("waiting", "failed")] == [
            [1]
        ] * 2
    assert load_report(tmp_path / "waiting-pickle").hang.groups[1].stack == [
        source_line(tmp_path / "job.py", "async_op", "<module>")
    ]
