"""From optimizers' updates to steps, without torch."""

from hypothesis import given
from hypothesis import strategies as st

from torchx_prof.agent.steps.rounds import Rounds


class Optimizer:
    def __init__(self, rounds, parameters=None):
        self.param_groups = [{"params": parameters or [object()]}]
        rounds.built(self)


@given(st.integers(1, 5).flatmap(lambda n: st.lists(st.permutations(range(n)), min_size=1, max_size=6)))
def test_step_ends_after_the_last_optimizer_in_any_order(orders):
    rounds = Rounds()
    optimizers = [Optimizer(rounds) for _ in orders[0]]
    for order in orders:
        assert [rounds.updated(optimizers[i]) for i in order] == [0] * (len(order) - 1) + [1]


@given(st.integers(2, 5), st.integers(0, 4), st.booleans())
def test_count_is_that_of_the_most_frequent_optimizer(period, phase, rare_first):
    rounds = Rounds()
    frequent, rare = Optimizer(rounds), Optimizer(rounds)
    steps = 0
    for i in range(20):
        due = [frequent, rare] if i % period == phase % period else [frequent]
        steps += sum(map(rounds.updated, reversed(due) if rare_first else due))
    assert steps == 20


def test_spare_or_replaced_optimizer_is_not_waited_for():
    rounds, parameters = Rounds(), [object()]
    spare, first = Optimizer(rounds, parameters), Optimizer(rounds, parameters)
    assert [rounds.updated(first) for _ in range(2)] == [1, 1]
    second = Optimizer(rounds)
    assert [rounds.updated(optimizer) for optimizer in (second, second)] == [1, 1]
    del spare


def test_optimizer_that_is_gone_is_not_waited_for():
    rounds = Rounds()
    kept = Optimizer(rounds)
    Optimizer(rounds)
    assert rounds.updated(kept) == 1
