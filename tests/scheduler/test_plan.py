import math

from scheduler.plan import plan_run

WINDOWS = [(10_000, 11_200), (53_200, 54_400)]


def test_a_run_ends_shortly_before_the_next_window():
    planned = plan_run(0, 600, WINDOWS)
    assert planned.window == WINDOWS[0]
    assert 9_000 < planned.start + 600 < 10_000


def test_a_run_that_can_still_end_inside_the_window_starts_at_once():
    assert plan_run(10_100, 600, WINDOWS).start == 10_100


def test_a_run_with_no_time_left_moves_to_the_window_after():
    planned = plan_run(10_900, 600, WINDOWS)
    assert planned.window == WINDOWS[1]
    assert 52_000 < planned.start + 600 < 53_200


def test_a_first_run_starts_at_once_since_its_length_is_unknown():
    assert plan_run(5, None, WINDOWS).start == 5


def test_with_no_window_or_an_endless_one_there_is_nothing_to_wait_for():
    assert plan_run(5, 600, []).start == plan_run(5, 600, [(0, math.inf)]).start == 5
