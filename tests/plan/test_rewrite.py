import copy
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.components import dist, utils
from torchx.specs import AppDef, Resource, Role

from torchx_prof import BadInput, Profile, profile_app

LIGHT_FLAGS = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--cuda-graph-trace=node"]
LIGHT_FLAGS += ["--cuda-event-trace=false", "--capture-range=nvtx", "--nvtx-capture=window@torchx_prof"]
LIGHT_FLAGS += ["--capture-range-end=repeat::async", "--kill=none", "--wait=primary"]
LIGHT_FLAGS += ["--output=rank%q{RANK}"]


def ddp(*args, j="2x4", gpu=4):
    return dist.ddp(*args, script="train.py", j=j, gpu=gpu)


def one_role(*command, replicas=1, **fields):
    return AppDef(
        "app", [Role("r", "", entrypoint=command[0], args=list(command[1:]), num_replicas=replicas, **fields)]
    )


def shape(app):
    return {role.name: (role.num_replicas, role.entrypoint) for role in app.roles}


def test_each_nodes_metrics_rank_is_a_replica_of_its_own_role():
    original = ddp("--lr", "3e-4", "")
    untouched = copy.deepcopy(original)
    app = profile_app(original, Profile())
    assert original == untouched
    assert app == profile_app(original, Profile())
    assert shape(app) == {"train-metrics": (2, "nsys"), "train": (6, "nsys")}
    command = ["python", "train.py", "--lr", "3e-4", ""]
    metrics = ["--gpu-metrics-devices=cuda-visible", "--gpu-metrics-frequency=1000"]
    assert app.roles[0].args == ["profile", *LIGHT_FLAGS, *metrics, *command]
    assert app.roles[1].args == ["profile", *LIGHT_FLAGS, *command]
    app.roles[0].env["MINE"] = "1"
    assert "MINE" not in app.roles[1].env and original == untouched


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"ranks": "5-6"},
            {"train-unprofiled": (6, "python"), "train-metrics": (1, "nsys"), "train": (1, "nsys")},
        ),
        ({"ranks": "0,4"}, {"train-metrics": (2, "nsys"), "train-unprofiled": (6, "python")}),
        ({"ranks": []}, {"train": (8, "python")}),
        ({"metrics_nodes": "1"}, {"train": (7, "nsys"), "train-metrics": (1, "nsys")}),
        ({"metrics_nodes": []}, {"train": (8, "nsys")}),
        ({"gpu_metrics": "off", "nsys": "/opt/nsys"}, {"train": (8, "/opt/nsys")}),
        ({"backend": "torch"}, {"train-metrics": (2, "python"), "train": (6, "python")}),
    ],
)
def test_the_roles_follow_the_options(options, expected):
    assert shape(profile_app(ddp(), Profile(**options))) == expected


def test_auto_collects_where_the_job_has_gpus():
    assert list(shape(profile_app(ddp(gpu=0), Profile()))) == ["train"]
    assert "train-metrics" in shape(profile_app(ddp(gpu=0), Profile(sbatch_args="--gres gpu:4")))


def flags(**options):
    return [role.args[1 : role.args.index("python")] for role in profile_app(ddp(), Profile(**options)).roles]


def test_the_users_flags_win_by_name_and_metrics_flags_stay_with_the_collector():
    collector, other = flags(nsys_args="-s cpu -t osrt --gpu-metrics-frequency 100")
    assert [flag for flag in other if flag.startswith(("--sample", "--trace"))] == [
        "--trace=osrt,nvtx",
        "--sample=cpu",
    ]
    assert set(collector) - set(other) == {
        "--gpu-metrics-devices=cuda-visible",
        "--gpu-metrics-frequency=100",
    }


def test_the_window_flags():
    assert flags(trace=[])[1][0] == "--trace=nvtx"
    assert not any("cuda" in flag for flag in flags(trace=[])[1])
    assert not any("capture" in flag for flag in flags(steps="all")[1])
    assert "--capture-range=cudaProfilerApi" in flags(steps="api")[1]
    assert "--capture-range-end=repeat:2:async" in flags(steps="1:2,5:6", watch=False)[1]
    assert "--capture-range-end=stop" in flags(watch=False)[1]
    assert "--capture-range-end=repeat::async" in flags(steps="none")[1]


def test_every_role_is_handled():
    app = AppDef("two", [*ddp(j="1x2").roles, *utils.echo(num_replicas=3).roles], {"key": "value"})
    assert shape(profile_app(app)) == {
        "train-metrics": (1, "nsys"),
        "train": (1, "nsys"),
        "echo": (3, "nsys"),
    }
    chosen = profile_app(app, Profile(roles="echo"))
    assert shape(chosen) == {"train": (1, "bash"), "echo": (3, "nsys")}
    assert chosen.metadata == {"key": "value"}


@pytest.mark.parametrize(
    ("command", "ranks", "expected"),
    [
        (
            ["torchrun", "--nproc", "3", "-m", "pkg.train", "--nnodes", "9"],
            3,
            ["python", "-m", "pkg.train", "--nnodes", "9"],
        ),
        (
            ["/v/python3", "-m", "torch.distributed.run", "--nproc-per-node=gpu", "a.py"],
            2,
            ["/v/python3", "a.py"],
        ),
        (
            ["sh", "-c", "A=1 torchrun --standalone --no-python ./a 'b c' ${app_id}"],
            1,
            ["./a", "b c", "${app_id}"],
        ),
        (["bash", "-c", "torchrun --nproc_per_node 2 a.py $HOME"], 1, None),
        (["bash", "-c", "torchrun --nproc_per_node 2 a.py; echo done"], 1, None),
        (["bash", "-c", "torchrun --nproc_per_node 2 a.py *.txt"], 1, None),
        (["deepspeed", "a.py"], 1, None),
    ],
)
def test_torchrun_is_taken_apart_only_where_no_shell_is_needed(command, ranks, expected):
    app = profile_app(one_role(*command, resource=Resource(4, 2, 9000)), Profile(gpu_metrics="off"))
    (role,) = app.roles
    assert (role.num_replicas, role.args[1 + len(LIGHT_FLAGS) :]) == (ranks, expected or command)


@given(st.lists(st.text(st.characters(exclude_characters="\0"))))
def test_dist_ddps_quoting_is_undone_exactly(args):
    role = profile_app(ddp(*args), Profile()).roles[1]
    assert role.args[1 + len(LIGHT_FLAGS) :] == ["python", "train.py", *args]


@pytest.mark.parametrize(
    ("app", "options", "message"),
    [
        (ddp(), {"ranks": "8"}, "rank 8 is outside the job. Choose from 0 to 7"),
        (ddp(), {"metrics_nodes": "0-2"}, "node 2 is outside the job. Choose from 0 to 1"),
        (ddp(), {"roles": "trian"}, "did you mean train"),
        (ddp(), {"roles": [], "ranks": "0"}, "a role that `roles` leaves out"),
        (ddp(j="1:2x4"), {}, "elastic node range 1:2"),
        (one_role("torchrun", "--nnodes=1:4", "a.py"), {}, "elastic node range 1:4"),
        (one_role("torchrun", "--nnodes=3", "a.py", replicas=2), {}, "--nnodes 3 differs"),
        (one_role("torchrun", "--max-restarts", "3", "a.py"), {}, "--max_restarts 3 cannot be kept"),
        (one_role("torchrun", "--log-dir=x", "a.py"), {}, "--log_dir x cannot be kept"),
        (one_role("torchrun", "--nproc-per-node=cpu", "a.py"), {}, "Give a number"),
        (one_role("nsys", "profile", "a"), {}, "under nsys already"),
        (one_role("a", "b\0"), {}, "without NUL"),
        (profile_app(ddp(), Profile()), {}, "profiled already"),
        (AppDef("none"), {}, "has no role"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(app, options, message):
    with pytest.raises(BadInput, match=message):
        profile_app(app, Profile(**options))


@st.composite
def layouts(draw):
    shapes = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 8)), min_size=1, max_size=3))
    nodes, world = sum(n for n, _ in shapes), sum(n * g for n, g in shapes)
    ranks = draw(st.just("all") | st.sets(st.integers(0, world - 1)))
    return shapes, Profile(
        ranks=ranks, metrics_nodes=draw(st.just("all") | st.sets(st.integers(0, nodes - 1)))
    )


@given(layouts())
def test_each_rank_is_placed_once_and_a_node_has_at_most_one_collector(drawn):
    shapes, profile = drawn
    roles = [dist.ddp(script=f"r{i}.py", j=f"{n}x{g}", gpu=g).roles[0] for i, (n, g) in enumerate(shapes)]
    app = profile_app(AppDef("app", roles), profile)
    placements = list(app.roles[0].placement.layout.placements())

    sizes = [g for n, g in shapes for _ in range(n)]
    places = [(node, local) for node, size in enumerate(sizes) for local in range(size)]
    assert [(placement.rank, (placement.node, placement.local_rank)) for placement in placements] == list(
        enumerate(places)
    )
    replicas = [(role.name, k) for role in app.roles for k in range(role.num_replicas)]
    assert Counter((placement.role, placement.replica) for placement in placements) == Counter(replicas)
    assert all(role.num_replicas for role in app.roles)

    by_name = {role.name: role for role in app.roles}
    profiled = [placement.rank for placement in placements if by_name[placement.role].entrypoint == "nsys"]
    assert profiled == (list(range(len(places))) if profile.ranks == "all" else profile.ranks)
    for node in range(len(sizes)):
        here = [placement for placement in placements if placement.node == node]
        collectors = [
            placement.rank
            for placement in here
            if any("gpu-metrics" in arg for arg in by_name[placement.role].args)
        ]
        wanted = profile.metrics_nodes == "all" or node in profile.metrics_nodes
        assert collectors == [placement.rank for placement in here if placement.rank in profiled][:wanted]
