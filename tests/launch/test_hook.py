import re
import sys

import pytest
from torchx import schedulers
from torchx.runner import get_runner

from tests.needs import ROOT
from tests.support.runs import run, torchx
from torchx_prof import BadInput, components, submit
from torchx_prof.plan.command_app import parse_env


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # So that no real Slurm is asked anything.
    monkeypatch.setenv("PATH", str(tmp_path))


def request_for(cfg=None, scheduler="slurm", **options):
    app = components.component(**{"script": "train.py", "j": "2x8", "gpu": "8", **options})
    with get_runner() as runner:
        return runner.dryrun(app, scheduler, cfg=cfg).request


def directives(request):
    return re.findall(r"^#SBATCH (.*)", request.materialize(), re.MULTILINE)


def test_one_allocation_and_one_srun():
    request = request_for(
        {"partition": "gpu", "constraint": "a|b", "comment": "two words"}, sbatch_args="-A lab"
    )
    assert directives(request) == [
        *("--job-name=train-metrics-0", "--nodes=2", "--ntasks-per-node=8", "--cpus-per-task=2"),
        *("--gpus-per-node=8", "--mem=64000", "--requeue", "--partition=gpu", "--constraint='a|b'"),
        *("--signal=URG@60", "--open-mode=append"),
    ]
    assert repr(request).startswith("sbatch --parsable '--comment=two words' -A lab $SBATCH_SCRIPT")
    (srun,) = re.findall(r"\| srun .*", request.materialize())
    assert "--ntasks=16 --distribution=block --kill-on-bad-exit=1 --wait=0" in srun


def test_the_users_own_resource_flags_replace_ours():
    ours = " ".join(
        directives(request_for(sbatch_args="--gres=gpu:h100:8 --mem-per-gpu=80G --cpus-per-gpu=8"))
    )
    assert not re.search("--mem|--gpus|--cpus", ours)


def test_resources_are_per_node():
    assert {"--cpus-per-task=3", "--mem=5000"} <= set(directives(request_for(cpu="20", memMB="5000")))
    assert "--gpus-per-node=4" in directives(request_for(h="gpu.large"))


def test_the_script_does_not_grow_with_the_job():
    small, large = (
        request_for(j=j, ranks=ranks).materialize() for j, ranks in (("2x8", "1-15"), ("1024x8", "1-8191"))
    )
    assert len(large) - len(small) < 30


def test_the_script_holds_no_inherited_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    for scheduler in ("slurm", "local_cwd"):
        assert "hunter2" not in repr(request_for(scheduler=scheduler))


@pytest.mark.parametrize("scheduler", ["slurm", "local_cwd"])
def test_a_script_that_is_not_here_gets_one_warning(scheduler, tmp_path, capsys):
    (tmp_path / "train.py").touch()
    request_for(scheduler=scheduler, cpu="16")
    request_for(scheduler=scheduler, script=None, m="train", cpu="16")
    assert "warning" not in capsys.readouterr().err
    request_for(scheduler=scheduler, script="trian.py", ranks="0-3", cpu="16")
    assert capsys.readouterr().err.count("warning: there is no 'trian.py' here") == 1


def test_other_schedulers_are_refused():
    role = components.component(script="train.py").roles[0]
    with pytest.raises(BadInput, match=r"'kubernetes' places each replica by itself.*-s slurm"):
        role.pre_proc("kubernetes", type("Info", (), {"request": None})())


def test_an_app_that_was_changed_after_the_rewrite_is_refused():
    app = components.component(script="train.py", gpu="2")
    del app.roles[1]
    with get_runner() as runner, pytest.raises(BadInput, match="changed after profile_app"):
        runner.dryrun(app, "slurm")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("A=", {"A": ""}),
        ("A=b=c;B=cuda,nvtx,C=x:1,y:2", {"A": "b=c", "B": "cuda,nvtx", "C": "x:1,y:2"}),
        ('{"A": "x,B=y"}', {"A": "x,B=y"}),
    ],
)
def test_env(text, expected):
    assert parse_env(text) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "6:3"], "6:3 is reversed; write 3:6"),
        (["--ranks", "4"], "rank 4 is outside the job"),
        (["--backend", "\x1b[2J"], r"backend='\x1b[2J': use one of"),
        (["--config", "none.toml"], "'none.toml' cannot be read"),
        (["--nsys_args=-o x"], "--output would break the plan"),
        (["--out", "taken"], "taken' holds another run. Give a new folder"),
        (["--out", "taken/run.json/below"], "cannot be written"),
        (["-j", "2by8"], "Write NODESxRANKS"),
        (["--gpu", "many"], "gpu='many': give a whole number"),
        (["-h", "gpu.lrge"], "did you mean gpu.large"),
        (["--env", "novalue"], "Write NAME=VALUE"),
        (["-m", "pkg"], "Give one of them"),
        (["--rdzv_port", "99999"], "is not a port"),
    ],
)
def test_torchx_run_refuses_without_a_traceback(tmp_path, words, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "run.json").write_text("{}")
    done = torchx("run", "-s", "slurm", "prof.component", "--script", "train.py", *words, code=1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--component", "dist.dpp"], "'dist.dpp' was not found"),
        (["--component", "dist.ddp"], "exactly one of --script and -m"),
        (["--component", "dist.ddp", "--", "-j", "1:2x8", "--script", "a.py"], "elastic node range 1:2"),
    ],
)
def test_wrap_refuses_without_a_traceback(words, message):
    done = torchx("run", "-s", "slurm", "prof.wrap", *words, code=1)
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("python train.py", {}, "Give a list"),
        ([], {}, "no program to run"),
        (["a", None], {}, "None cannot reach a program"),
        (["a"], {"nodes": 0}, "nodes=0"),
        (["a"], {"args": (1,)}, "are for a callable"),
        (["a"], {"scheduler": "local"}, "did you mean local_cwd"),
        (["a"], {"scheduler": "slurm"}, "needs sbatch"),
        (["a"], {"cfg": {"logdir": "x"}}, "did you mean log_dir"),
        (["a"], {"profile": {"steps": "1:2"}}, "is not a Profile"),
        (["torchrun", "a.py"], {"ranks_per_node": 2}, "starts ranks of its own"),
    ],
)
def test_submit_refuses(tmp_path, target, options, message):
    with pytest.raises(BadInput, match=message):
        submit(target, **{"scheduler": "local_cwd", **options})
    assert not list(tmp_path.iterdir())


def test_help_lists_the_options():
    for name in ("prof.component", "prof.wrap"):
        assert "--cuda_graph_trace" in torchx("run", "-s", "slurm", name, "--help").stdout


def test_installing_changes_nothing_else_of_torchx():
    listed = torchx("builtins").stdout.split()
    assert {"dist.ddp", "utils.echo"} <= set(listed)
    assert sorted(name for name in listed if name.startswith("prof.")) == ["prof.component", "prof.wrap"]
    assert list(schedulers.get_scheduler_factories()) == list(schedulers.DEFAULT_SCHEDULER_MODULES)


@pytest.mark.parametrize(
    "module",
    ["torchx_prof", "torchx_prof.cli.main", "torchx_prof.node.entry.planned", "torchx_prof.cli.exec"],
)
def test_start_up_loads_nothing_heavy(module):
    heavy = "{'torch', 'torchx', 'numpy', 'submitit', 'rich', 'msgspec', 'pynvml'}"
    assert (
        run(sys.executable, "-c", f"import sys, {module}; print({heavy} & set(sys.modules))").stdout
        == "set()\n"
    )


@pytest.mark.parametrize(
    ("options", "env", "binding"),
    [
        ({}, {}, ["--cpu-bind=none"]),
        ({"srun_args": "--cpu-bind=cores"}, {}, ["--cpu-bind=cores"]),
        ({"srun_args": "wrapper --hint=x"}, {}, ["--cpu-bind=none"]),
        ({"sbatch_args": "--hint=nomultithread"}, {}, []),
        ({}, {"SLURM_CPU_BIND": "sockets"}, []),
        (
            {},
            {"SLURM_CPU_BIND": "quiet,mask_cpu:0x3", "SLURM_CPU_BIND_TYPE": "mask_cpu:"},
            ["--cpu-bind=none"],
        ),
    ],
)
def test_ranks_share_their_nodes_cpus_unless_the_user_chose(monkeypatch, options, env, binding):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    (srun,) = re.findall(r"\| srun .*", request_for(**options).materialize())
    assert re.findall(r"--cpu-bind=\S+", srun) == binding


@pytest.mark.parametrize("script", ["srun.sbatch", "torchrun.sbatch"])
def test_the_example_scripts_bind_no_rank(script):
    assert re.search(r"^srun .*--cpu-bind=none", (ROOT / "slurm" / script).read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({}, True),
        ({"gpu": None, "sbatch_args": "--gres=gpu:8"}, True),
        ({"cpu": "16"}, False),
        ({"gpu": None}, False),
        ({"h": "gpu.large"}, False),
        ({"sbatch_args": "-c 12"}, False),
    ],
)
def test_a_gpu_job_with_the_default_cpus_is_warned(capsys, options, warned):
    request_for(**options)
    assert ("takes the default of 16 CPUs a node" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("line", "j", "warned"),
    [
        ("torchrun a.py", "2x8", True),
        ("torchrun a.py", "2x1", False),
        ("# torchrun\npython a.py", "2x8", False),
    ],
)
def test_a_launcher_script_on_every_rank_is_warned_of(tmp_path, capsys, line, j, warned):
    (tmp_path / "launch.sh").write_text(line)
    request_for(script=None, args="bash launch.sh", j=j)
    assert ("give the shape 2x1" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("shape", [(100_000, 8), (999_999_999, 1), (2, 100_000)])
def test_a_shape_past_the_limit_is_refused(shape):
    with pytest.raises(BadInput, match="limit of 65536 ranks"):
        request_for(j="{}x{}".format(*shape))
    with pytest.raises(BadInput, match="limit of 65536 ranks"):
        submit(["true"], nodes=shape[0], ranks_per_node=shape[1])


@pytest.mark.parametrize(("line", "tasks"), [("torchrun --nproc-per-node 8 a.py", 1), ("python a.py", 2)])
def test_without_a_shape_a_launcher_script_runs_once(tmp_path, line, tasks):
    (tmp_path / "launch.sh").write_text(line)
    assert f"--ntasks-per-node={tasks}" in directives(request_for(script=None, args="bash launch.sh", j=None))
