"""The verdict on a hang, from evidence that the tests lay out, and from a simulated job's dumps."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.analysis.simulated_hang import FAULTS, SimulatedHang
from torchx_prof.analysis.hang import liveness
from torchx_prof.analysis.hang.diagnose import diagnose, shows_a_wait
from torchx_prof.analysis.hang.stack_text import stack_lines
from torchx_prof.rundir.evidence import (
    Call,
    FlightRecord,
    GpuState,
    Helper,
    ProcessGroup,
    RankEvidence,
    packed,
    unpacked,
)
from torchx_prof.traces.flight_recorder import reduce_dumps

NOW_NS = 10**18
WAITS = ["train.py:9 in main", "torch/distributed/distributed_c10d.py:1 in all_reduce"]
WORLD = ("0", "default_pg", range(4))


def rank(number, *calls, groups=(WORLD,), backend="gloo:", **fields):
    """In `calls`, a group's place and a number stand for an all-reduce. All that came before are done."""
    calls = [Call(*call, "all_reduce", size="8 Float") if isinstance(call, tuple) else call for call in calls]
    stated = [ProcessGroup(backend + name, title, packed(members), 4) for name, title, members in groups]
    for call in calls:
        stated[call.group].entered = max(stated[call.group].entered, 0 if call.is_p2p else call.number)
    stack = WAITS if calls or fields.get("may_wait") else ["train.py:5 in main"]
    record = FlightRecord(stated, calls, NOW_NS - 300 * 10**9, bool(calls) * (NOW_NS - 300 * 10**9))
    usual = {"stack": stack, "source": stack[0], "may_wait": bool(calls), "step": 7, "record": record}
    state = fields.pop("state", "running")
    return RankEvidence(number, state, f"n{number // 2}", time_ns=NOW_NS, **usual | fields)


def others(*numbers, **fields):
    return [rank(number, (0, 5), **fields) for number in numbers]


def verdict(*ranks):
    hang = diagnose(sorted(ranks, key=lambda each: each.rank))
    return hang.ranks, hang.kind


def test_the_sentence_has_the_rank_the_host_the_line_and_the_collective():
    hang = diagnose([*others(0, 1), rank(2), *others(3)])
    assert hang.text == (
        "The job hangs in step 7: rank 2 on n1 is stuck at train.py:5 in main, "
        "while others wait in `all_reduce` #5 of the default group."
    )
    assert [(group.ranks, group.hosts) for group in hang.groups] == [([2], ["n1"]), ([0, 1, 3], ["n0", "n1"])]


@pytest.mark.parametrize("state", ["gil", "stopped", "ended", "silent"])
def test_a_rank_that_cannot_answer_is_named_by_its_state(state):
    assert verdict(*others(0, 1, 3), rank(2, state=state, record=None, stack=[])) == ([2], state)


def test_silence_is_no_evidence_where_most_ranks_are_silent():
    assert verdict(*others(0), *(RankEvidence(n, "silent") for n in (1, 2, 3))) == ([], "unknown")


def test_waits_are_followed_across_groups_to_their_root():
    pair = ("1", "TENSOR", [2, 3])
    hang = diagnose([*others(0, 1), rank(2, (1, 5), groups=[WORLD, pair]), rank(3, groups=[WORLD, pair])])
    assert hang.ranks == [3] and hang.text.endswith("of the default group.")
    chain = [("1", "A", [0, 1]), ("2", "B", [1, 2]), ("3", "C", [2, 3])]
    hang = diagnose([*(rank(n, (n, 5), groups=chain) for n in range(3)), rank(3, groups=chain)])
    assert hang.ranks == [3] and hang.text.endswith("`all_reduce` #5 of group C, and more wait for those.")


def test_a_rank_in_a_receive_that_no_record_shows_is_a_victim():
    assert verdict(*others(0, 1), rank(2, may_wait=True), rank(3)) == ([3], "absent")
    assert verdict(*(rank(n, may_wait=True, record=None) for n in (0, 1, 2)), rank(3)) == ([3], "absent")


def test_a_rank_that_waits_elsewhere_is_named_if_nothing_else_is():
    assert verdict(*others(0, 1, 2), rank(3, may_wait=True)) == ([3], "absent")


def test_ranks_that_all_wait_alike_get_no_blame():
    hang = diagnose([rank(n, may_wait=True, record=None) for n in range(4)])
    assert hang.ranks == [] and "every rank waits at train.py:9 in main" in hang.text
    hang = diagnose(others(0, 1, 2, 3))
    assert (hang.ranks, hang.kind) == ([], "unfinished") and "network" in hang.advice


def test_ranks_that_are_all_stuck_by_themselves_are_all_named():
    assert verdict(*map(rank, range(4))) == ([0, 1, 2, 3], "absent")


def test_an_idle_rank_that_nobody_waits_for_is_not_named():
    assert verdict(*others(0, 1, 2), rank(3), rank(4, record=None, world=4)) == ([3], "absent")
    joining = [rank(n, may_wait=True, record=None) for n in range(3)]
    assert verdict(*joining, rank(3, record=None), rank(4, record=None, world=4)) == ([3], "absent")


def test_a_victim_that_spins_with_the_gil_behind_a_collective_is_not_named():
    spins = rank(2, state="gil", record=None, busy=True)
    assert verdict(*others(0, 1, backend=""), spins, rank(3, backend="")) == ([3], "absent")
    assert verdict(*others(0, 1, 3, backend=""), spins) == ([2], "gil")


def test_a_receive_that_was_posted_ahead_does_not_hide_its_rank():
    ahead = rank(3, Call(0, 1, "recv", peer=0), may_wait=False)
    assert verdict(*others(0, 1, 2), ahead) == ([3], "absent")


@pytest.mark.parametrize("odd", [Call(0, 5, "barrier"), Call(0, 5, "all_reduce", size="9 Float")])
def test_a_mismatch_names_the_few_and_both_calls(odd):
    hang = diagnose([rank(0, odd), *others(1, 2, 3)])
    assert (hang.ranks, hang.kind) == ([0], "mismatch")
    assert f"`{odd.operation}` #5" in hang.text and "the others' `all_reduce` with 8 Float" in hang.text


def test_a_mismatch_of_two_is_settled_by_habit_or_by_the_step_or_not_at_all():
    pair, barrier = {"groups": [("0", "default_pg", [0, 1])]}, Call(0, 5, "barrier")
    first = rank(0, (0, 5), **pair)
    assert verdict(first, rank(1, replace(barrier, out_of_turn=True), **pair)) == ([1], "mismatch")
    assert verdict(first, rank(1, barrier, step=8, **pair)) == ([1], "mismatch")
    hang = diagnose([first, rank(1, barrier, **pair)])
    assert (hang.ranks, hang.kind) == ([], "mismatch") and "rank 1 on n0 in `barrier` #5" in hang.text


def test_groups_called_in_different_orders_name_the_rank_that_broke_the_order():
    groups = [WORLD, ("1", "undefined", range(4))]
    assert verdict(*others(0, 1, 2, groups=groups), rank(3, (1, 5), groups=groups)) == ([3], "deadlock")
    # Rank 3 has skipped the pair's call, so rank 2, alone in it, is the victim.
    groups = [WORLD, ("1", "undefined", [2, 3])]
    skipped = rank(3, Call(0, 5, "all_reduce", size="8 Float", out_of_turn=True), groups=groups)
    assert verdict(*others(0, 1), rank(2, (1, 5), groups=groups), skipped) == ([3], "deadlock")


def test_a_gpu_that_is_lost_or_has_not_started_the_call_is_named():
    lost = [GpuState(0, own=True, answers=False)]
    assert verdict(*others(0, 1, 2), *others(3, gpus=lost)) == ([3], "gpu")
    assert verdict(*others(0, 1, 2), *others(3, gpus=[replace(lost[0], own=False)])) == ([], "unfinished")
    started = (rank(n, Call(0, 5, "all_reduce", "started", "8 Float")) for n in range(3))
    assert verdict(*started, *others(3)) == ([3], "behind")


@pytest.mark.parametrize(
    ("short", "named"), [([5], [2, 5]), ([0], [2]), ([7], [2]), ([4, 5], [2]), ([], [2])]
)
def test_in_dumps_a_second_host_that_stopped_early_is_named_unless_it_may_log_or_be_a_stage(short, named):
    def dumped(n):
        groups = [
            ("0", "default_pg", range(8)),
            ("1", "MODEL", range(8)),
            (f"2{n // 2}", "PAIR", [n & ~1, n | 1]),
        ]
        calls = [] if n == 2 else [(0, 5)] if n in short else [(0, 5), (1, 5), (0, 6)]
        return rank(n, *calls, groups=groups, stack=[], may_wait=False)

    assert diagnose(list(map(dumped, range(8)))).ranks == named


def test_a_loader_is_named_only_while_its_rank_waits_for_it():
    worker = Helper(77, "running", ["data.py:3 in __getitem__"], "data.py:3 in __getitem__", loads=True)
    loading = rank(3, stack=["train.py:4 in main", "torch/utils/data/dataloader.py:1 in _get_data"])
    hang = diagnose([*others(0, 1, 2), replace(loading, helpers=[Helper(76, "running"), worker])])
    assert (hang.kind, hang.source) == ("loader", worker.source)
    assert "  loader worker 77:" in stack_lines(hang.groups, full=False)
    assert diagnose([*others(0, 1, 2), rank(3, helpers=[worker])]).source == "train.py:5 in main"
    stopped = diagnose([*others(0, 1, 2), replace(loading, helpers=[Helper(76, "stopped")])])
    assert "a loader worker that is stopped" in stopped.text


def test_1024_ranks_read_as_three_stacks():
    world = {"groups": [("0", "default_pg", range(1024))]}
    ranks = [rank(n, (0, 5), **world, stack=[f"stage{n // 512}.py:1 in f", *WAITS]) for n in range(1024)]
    ranks[700] = rank(700, **world)
    hang = diagnose(ranks)
    assert [len(group.ranks) for group in hang.groups] == [1, 512, 511]
    assert len(list(stack_lines(hang.groups, full=False))) == 10


def test_collectives_that_go_on_are_no_hang_unless_a_rank_has_long_waited():
    evaluating = rank(0)
    assert not liveness.is_at_work([evaluating], None, 300)
    evaluating.record.last_call_ns = NOW_NS - 10**9
    assert liveness.is_at_work([evaluating], None, 300)
    assert not liveness.is_at_work([evaluating, *others(1)], None, 300)


@pytest.mark.parametrize(("idle_s", "spared"), [(20, True), (400, False)])
def test_a_slow_start_or_save_is_spared_for_five_minutes(idle_s, spared):
    new = {"step": None, "record": None, "idle_ms": idle_s * 1000}
    joining, asleep = rank(0, may_wait=True, **new), rank(1, **new)
    assert not liveness.is_at_work([joining, asleep], [joining, asleep], 10)
    importing = replace(asleep, busy=True, stack=["<frozen importlib._bootstrap>:1 in _load"])
    compiling = replace(asleep, helpers=[Helper(7, "unseen", busy=True)])
    for slow in (compiling, replace(asleep, state="unseen")):
        assert liveness.is_at_work([joining, slow], [joining, slow], 10) == spared
    for later in (importing, replace(asleep, stack=["train.py:6 in main"]), RankEvidence(1, "silent")):
        assert liveness.is_at_work([joining, asleep], [joining, later], 10) == spared
    assert liveness.is_at_work([rank(0, idle_ms=idle_s * 1000), importing], None, 10) == spared
    saving = rank(1, in_profiler=True, idle_ms=idle_s * 1000)
    assert liveness.is_at_work([saving], None, 10) == spared
    assert not liveness.is_at_work(others(0, in_profiler=True), None, 10)


def test_a_busy_job_whose_steps_are_never_seen_is_no_hang():
    serving = [rank(0, step=None, record=None, busy=True, idle_ms=10**7)]
    assert liveness.is_at_work(serving, serving, 300)


@given(st.lists(st.integers(0, 40), unique=True))
def test_packed_ranks_keep_their_order(ranks):
    assert list(unpacked(packed(ranks))) == ranks
    assert len(packed(range(3, 9000, 8))) == 3


def simulated(seed, kind):
    draw = random.Random(seed)
    shape = draw.choice([1, 2, 4]), draw.choice([1, 2, 3]), draw.choice([2, 4])
    size, share = shape[0] * shape[1] * shape[2], draw.uniform(0.5, 0.9)
    planted = draw.sample(range(size), 0 if kind is None else draw.choice([1, 2]) if size > 4 else 1)
    ways = draw.choice([1, 3, 7, 50]), draw.random() < 0.5, draw.choice([1, 3])
    job, short = SimulatedHang(*shape, dict.fromkeys(planted, (kind, share)), *ways), draw.random() < 0.5
    records = (reduce_dumps([job.dump(n, only_unfinished=short)], n) for n in range(size))
    return planted, [RankEvidence(n, "running", record=record) for n, record in enumerate(records)]


@pytest.mark.parametrize("kind", FAULTS)
def test_in_simulated_jobs_no_innocent_rank_is_named(kind):
    found = 0
    for planted, evidence in (simulated(seed, kind) for seed in range(150)):
        named = diagnose(evidence).ranks
        assert set(named) <= set(planted)
        found += bool(named)
    # A GPU that only stops looks like its peers, unless its call ends without it.
    assert found >= {"host": 150, "error": 130, "gpu": 0}[kind]


def test_simulated_jobs_that_end_well_show_no_wait():
    assert not any(shows_a_wait(simulated(seed, None)[1]) for seed in range(40))
