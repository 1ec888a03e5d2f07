"""Arguments and variables reach the program byte for byte."""

import os
import sys
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runs import LIGHT, captured, run, seen_by, succeeded, torchx
from torchx_prof import Profile, submit

AWKWARD = ["", " ", "a  b", "'", '"', 'it\'s "so"', "a,b", "x\ny", "cr\r\n", ":", "$HOME", "$$", "${app_id}"]
AWKWARD += [
    "%q{X}",
    "%j",
    "scope=[]",
    "\\",
    "`id`",
    "$(id)",
    "#SBATCH -N9",
    "é☃",
    os.fsdecode(b"\xff"),
    "--",
    "A=b=c",
]
MANY = [f"argument {number}" for number in range(500)]
ENV = {f"V{index}": value for index, value in enumerate(AWKWARD)}
# One rank of each role.
SHAPE = {"ranks_per_node": 3, "gpus_per_node": 1}


def assert_arrived(folder, args, env, ranks=3):
    for rank in range(ranks):
        seen = seen_by(folder, rank)
        assert seen["args"] == args
        assert {name: seen["env"].get(name) for name in env} == env


def test_through_submit(scheduler, tmp_path):
    args = [*AWKWARD, "-v", "-v", *MANY, "x" * 100_000]
    env = {**ENV, "odd.name": "kept", "TMPDIR": str(tmp_path), "SEEN": str(tmp_path)}
    job = submit(
        [*LIGHT, *args], env=env, profile=Profile(steps="1:2", ranks="0-1"), scheduler=scheduler, **SHAPE
    )
    succeeded(job)
    assert_arrived(tmp_path, args, env)
    assert captured(job.run_dir) == {0: [1], 1: [1]}


def test_through_torchx_run(scheduler, tmp_path):
    env = ",".join(f"{name}={value}" for name, value in {**ENV, "SEEN": tmp_path}.items())
    options = ["-j", "1x3", "--gpu", "1", "--ranks", "0-1", "--steps", "1:2", "--out", "run", "--env", env]
    torchx(
        "run",
        "-s",
        scheduler,
        "prof.component",
        *options,
        "--args=-v -v 'a b'",
        "--",
        *LIGHT,
        *AWKWARD,
        *MANY,
    )
    succeeded("run")
    assert_arrived(tmp_path, [*AWKWARD, *MANY, "-v", "-v", "a b"], ENV)


def test_through_exec(tmp_path):
    env = {**ENV, "BASH_FUNC_module%%": "() { :; }", "SEEN": str(tmp_path)}
    run("torchx-prof", "exec", "--steps=1:2", "--out=run", "--", *LIGHT, *AWKWARD, env=os.environ | env)
    assert_arrived(tmp_path, AWKWARD, env, ranks=1)
    assert captured("run") == {0: [1]}


def test_the_program_keeps_its_input_descriptors_umask_and_signals():
    program = (
        "import os, signal, sys; os.write(int(sys.argv[1]), sys.stdin.buffer.read());"
        "print(signal.pthread_sigmask(signal.SIG_BLOCK, []), int(signal.getsignal(15)), os.umask(0))"
    )
    with open("third", "wb") as third:
        command = ["torchx-prof", "exec", "--", sys.executable, "-c", program, str(third.fileno())]
        done = run(*command, input="typed", pass_fds=[third.fileno()], umask=0o27)
    assert (done.stdout, Path("third").read_text()) == (f"set() 0 {0o27}\n", "typed")


words = st.lists(
    st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=4
)


def test_generated_words_through_the_real_batch_script(cluster, tmp_path):
    @settings(max_examples=6)
    @given(st.lists(words.map("".join), min_size=20, max_size=40))
    def check(args):
        env = {f"V{index}": value for index, value in enumerate(args)} | {"SEEN": str(tmp_path), "STEPS": "0"}
        succeeded(submit([*LIGHT, *args], env=env, ranks_per_node=2, profile=Profile(ranks=[0])))
        assert_arrived(tmp_path, args, env, ranks=2)

    check()
