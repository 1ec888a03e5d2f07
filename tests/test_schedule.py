import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchx_prof.schedule import NEVER, Schedule, Window, WindowState


@pytest.mark.parametrize(
    ("steps", "windows"), [("1:3,7:8", [range(1, 3), range(7, 8)]), ("all", [range(NEVER)]), (None, [])]
)
def test_the_planned_windows(steps, windows):
    assert [(window.id, window.steps) for window in Schedule(Window, steps)] == list(enumerate(windows))


@given(st.lists(st.builds(range, st.integers(0, 30), st.integers(0, 30))))
def test_a_schedule_takes_exactly_the_free_steps_and_no_id_changes(wishes):
    schedule, taken = Schedule(Window, "10:12"), [range(10, 12)]
    for steps in wishes:
        if steps and set(steps).isdisjoint(step for span in taken for step in span):
            assert schedule.add(steps).id == len(taken)
            taken.append(steps)
        else:
            with pytest.raises(ValueError, match=r"overlap|needs a step"):
                schedule.add(steps)
    assert [schedule[id].steps for id in range(len(schedule))] == taken
    assert [window.steps for window in schedule] == sorted(taken, key=min)


def test_an_open_window_cannot_be_dropped_without_closing():
    window = Window(4, range(2))
    window.move_to(WindowState.OPEN)
    with pytest.raises(RuntimeError, match="window 4 cannot go from open to lost"):
        window.move_to(WindowState.LOST)
