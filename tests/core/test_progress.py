"""Progress lines, on a clock that the test advances."""

import pytest

from prsflow.core.parallel import map_ordered
from prsflow.core.progress import report_progress, track_progress


class Clock:
    seconds = 0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


def consume_items(items, clock, seconds_per_item):
    for _ in items:
        clock.seconds += seconds_per_item


def test_a_task_under_ten_seconds_prints_nothing(clock, capsys):
    with report_progress("task", clock):
        consume_items(track_progress(range(9)), clock, 1)
    assert capsys.readouterr() == ("", "")


def test_nothing_is_printed_after_the_block_ends(clock, capsys):
    with report_progress("task", clock):
        pass
    consume_items(track_progress(range(9)), clock, 100)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("threads", [1, 3])
def test_mapped_chunks_are_counted_as_their_results_are_consumed(clock, capsys, threads):
    with report_progress("task", clock):
        consume_items(map_ordered(abs, range(25), threads), clock, 1)
    assert capsys.readouterr().err.splitlines() == [
        "task: running for 0:10, now at 10 of 25 chunks",
        "task: running for 0:20, now at 20 of 25 chunks",
    ]


def test_a_stream_of_unknown_length_has_no_total(clock, capsys):
    with report_progress("task", clock):
        consume_items(map_ordered(abs, iter(range(3)), 1), clock, 4)
    assert capsys.readouterr().err == "task: running for 0:12, now at 3 chunks\n"


def test_an_hour_of_short_loops_prints_a_few_lines(clock, capsys):
    with report_progress("task", clock):
        for _ in range(1_200):
            consume_items(track_progress(range(3)), clock, 1)
    assert 12 <= len(capsys.readouterr().err.splitlines()) <= 20


def test_the_outermost_task_reports_the_named_loop_of_a_worker_thread(clock, capsys):
    def run_chain(_):
        consume_items(track_progress(range(15), "iterations"), clock, 1)

    with report_progress("outer", clock), report_progress("inner", clock):
        list(map_ordered(run_chain, [0], 2))
    assert capsys.readouterr().err == "outer: running for 0:10, now at 10 of 15 iterations\n"


def test_a_loop_that_ended_early_is_not_reported(clock, capsys):
    with report_progress("task", clock):
        for _ in track_progress(range(99), "iterations"):
            break
        consume_items(track_progress(range(2)), clock, 5)
    assert capsys.readouterr().err == "task: running for 0:10, now at 2 of 2 chunks\n"
