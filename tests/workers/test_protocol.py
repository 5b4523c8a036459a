"""What passes between a driver and a worker, with both ends in this process."""

import signal
import threading

import pytest

import trajframe as tj
from trajframe.errors import option, use_flags
from trajframe.workers.interrupts import Interrupted, deferred_interrupts
from trajframe.workers.messages import answer, decode_answer, encode_call, raise_failures
from trajframe.workers.state import WorkerState


class Tally(list):
    pass


class MissingRun(tj.TrajframeError):
    def __init__(self, *, run):
        super().__init__("the run is missing.")
        self.run = run


def call(function, state=None):
    return raise_failures([decode_answer(answer(state or WorkerState(), encode_call(function, ())))])[0]


def refuse(run):
    raise MissingRun(run=run)


def test_a_worker_keeps_one_object_of_each_type():
    state = WorkerState("text")
    state.find_or_make(Tally).append(1)
    state.keep("other")
    assert (state.find_or_make(Tally), state.require(str), state.find(list)) == ([1], "other", None)
    assert (state.take(Tally), state.take(Tally)) == ([1], None)


def test_an_error_arrives_with_its_type_and_facts():
    with pytest.raises(MissingRun, match=r"^the run is missing\.$") as raised:
        call(lambda _: refuse("a"))
    assert raised.value.run == "a"


def test_an_error_whose_facts_cannot_be_sent_keeps_its_message():
    with pytest.raises(tj.TrajframeError, match=r"^the run is missing\.$"):
        call(lambda _: refuse(threading.Lock()))


def test_a_worker_names_options_as_its_driver_does():
    try:
        use_flags({"n_steps": "--steps"})
        from_a_shell = encode_call(option_on_worker := lambda _: option("n_steps"), ())
        use_flags({})
        assert decode_answer(answer(WorkerState(), from_a_shell)) == "--steps"
    finally:
        use_flags({})
    assert call(option_on_worker) == "n_steps="


def test_two_hangups_wait_for_the_work_in_hand():
    stored = []
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted) as stopped, deferred_interrupts():
            assert callable(signal.getsignal(signal.SIGHUP))
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGHUP)
            stored.append("work")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (stored, stopped.value.signal_number) == (["work"], signal.SIGHUP)


def test_under_nohup_a_hangup_is_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with deferred_interrupts():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_an_absurd_number_of_workers_is_refused_before_any_starts(tmp_path):
    with pytest.raises(tj.TrajframeError, match="workers=1000000 is far too many"):
        tj.collect("Pendulum-v1", n_steps=10**9, workers=10**6, out=tmp_path)
    assert not list(tmp_path.iterdir())
