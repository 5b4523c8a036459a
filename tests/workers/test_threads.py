import threading

import pytest

from trajframe.workers.threads import map_threads


def test_results_come_in_order_on_the_callers_thread_and_calls_nest():
    seen = []

    def report(result):
        seen.append((result, threading.current_thread()))

    results = map_threads(lambda n: sum(map_threads(abs, range(n), 8)), range(40), 8, on_result=report)
    assert results == [n * (n - 1) // 2 for n in range(40)]
    assert seen == [(result, threading.current_thread()) for result in results]


def test_the_earliest_error_is_raised_and_no_more_items_are_begun():
    begun, both = [], threading.Barrier(2, timeout=30)

    def fail(item):
        begun.append(item)
        both.wait()
        raise ValueError(item)

    with pytest.raises(ValueError, match="0"):
        map_threads(fail, range(10), 2)
    assert sorted(begun) == [0, 1]
