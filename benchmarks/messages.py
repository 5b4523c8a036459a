"""What the driver pays for each worker: the sizes of messages, and its own time to send, receive and store them."""

import time
from contextlib import closing

import numpy as np

from benchmarks.harness import best_seconds, report, scratch
from trajframe.envs.task import find_task
from trajframe.learn.learner import Learner
from trajframe.learn.settings import Settings
from trajframe.rollout.plan import BlockPlan, LanePlan, RolloutPlan
from trajframe.rollout.storage import DriverStorage
from trajframe.rollout.worker import WorkerPlan, roll_blocks
from trajframe.store.info import RunInfo
from trajframe.store.writer import RunWriter
from trajframe.workers.messages import answer, decode_answer, encode_call
from trajframe.workers.processes import Processes
from trajframe.workers.state import WorkerState

LANES, TICKS, ROUNDS = 8, 256, 200


def echo(_: WorkerState, vector: np.ndarray) -> np.ndarray:
    return vector


def measure(env: str, pool: Processes) -> None:
    task, state, steps = find_task(env), WorkerState(), LANES * TICKS
    learner = Learner.new(task, Settings(), seed=0)
    rollout = RolloutPlan(task, LanePlan(LANES, LANES), (0,))
    plan = WorkerPlan(rollout, [BlockPlan(0, range(LANES), (0,))], sends_rows=True)
    answer(state, encode_call(roll_blocks, (plan, learner.actor(), 2)))
    request = encode_call(roll_blocks, (None, learner.actor(), TICKS))
    start = time.perf_counter()
    reply = answer(state, request)
    report(f"{env}: a worker's time for a step", (time.perf_counter() - start) / steps * 1e6, "µs")
    report("  the policy and critic, sent for each round", len(request) / 1e3, "kB")
    report("  a step, sent back", len(reply) / steps, "B")

    def store() -> None:
        with scratch() as out:
            storage = DriverStorage(RunWriter.create(out, RunInfo()), task, ())
            for number in range(ROUNDS):
                storage.add(pool, decode_answer(reply), {0: number * steps + LANES * np.arange(TICKS)}, 0)
            storage.close(pool, "finished", keep_open=True)

    report("  the driver's time to unpack and store a step", best_seconds(store, 1) / ROUNDS / steps * 1e6, "µs")
    vector = learner.policy.parameters
    report("  a gradient or Fisher-vector product, each way", len(encode_call(echo, (vector,))) / 1e3, "kB")
    report("  its round trip to a process", best_seconds(lambda: pool.call(echo, [(vector,)]), 200) * 1e6, "µs")


if __name__ == "__main__":
    with closing(Processes(1)) as processes:
        for name in ("Hopper-v5", "Humanoid-v5"):
            measure(name, processes)
