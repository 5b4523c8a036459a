import subprocess
import sys
import threading

import pytest

import trajframe as tj
from trajframe.workers import threads
from trajframe.workers.threads import map_threads, meanwhile, on_new_thread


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


def test_a_new_threads_error_reaches_the_caller():
    with on_new_thread(lambda: 1 / 0) as future, pytest.raises(ZeroDivisionError):
        future.result()


def test_the_caller_does_the_work_when_python_gives_no_thread(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threads, "_pool", refuse)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert map_threads(abs, [-1, -2, -3], 3) == [1, 2, 3]
    with meanwhile(lambda: 4, on_a_thread=True) as result:
        assert result() == 4


AFTER_THE_MAIN_THREAD = """
import sys, threading
import trajframe as tj

def learner(out=sys.argv[1]):
    threading.main_thread().join()  # so that even the libraries are first loaded afterwards
    import gymnasium as gym
    from trajframe.workers.threads import map_threads

    both = threading.Barrier(2, timeout=30)
    map_threads(lambda _: both.wait(), range(2), 2)
    steps = tj.collect("Pendulum-v1", n_episodes=1, out=out, name="collected", workers=1).collect()
    tj.write(steps, out, name="written")
    print(tj.read(out).select(tj.returns(0.9)).height)
    env = tj.Recorder(gym.make("Pendulum-v1"), out, name="left-open")
    env.reset(seed=0)
    for _ in range(7):
        env.step(env.action_space.sample())

threading.Thread(target=learner).start()
"""


def test_a_thread_that_outlives_the_main_one_collects_writes_reads_and_records(tmp_path):
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (done.stdout.strip(), done.stderr) == ("400", "")
    assert dict(tj.runs(tmp_path).select("run", "steps").rows()) == {"collected": 200, "left-open": 7, "written": 200}
