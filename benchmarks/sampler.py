"""`tj.Sampler` against NumPy's indexing, SB3's ReplayBuffer and TorchRL's SliceSampler, and its memory.

python -m benchmarks.sampler [transitions] [sequences] [stacks] [cache] [--cache-gb 10]

A peer that is not installed is left out. The memory figures need Linux.
"""

import argparse
import importlib.util
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import in_turns, report, run_python, scratch

ROWS, EPISODE, BATCH = 1_000_000, 200, 256
TRANSITIONS = ["state", "action", "reward", "terminated", "next_state"]
STACKS = {"state": range(-3, 1)}


def microseconds(*ways: Callable[[], object], calls: int = 200) -> list[float]:
    """The processor's time for one call of each."""

    def measure(way: Callable[[], object]) -> float:
        start = time.thread_time()
        for _ in range(calls):
            way()
        return 1e6 * (time.thread_time() - start) / calls

    return in_turns(*(partial(measure, way) for way in ways), rounds=15)


def locomotion(rows: int = ROWS, width: int = 17, first_row: int = 0) -> pl.DataFrame:
    rng, row = np.random.default_rng(first_row), first_row + np.arange(rows)
    steps = pl.DataFrame(
        {
            "episode": row // EPISODE,
            "step": row % EPISODE,
            "state": rng.random((rows, width), np.float32),
            "action": rng.random((rows, 6), np.float32),
            "reward": rng.random(rows, np.float32),
            "terminated": row % EPISODE == EPISODE - 1,
        }
    )
    return steps.with_columns(final_state=pl.when("terminated").then(pl.col("state").arr.to_list()))


def transitions() -> None:
    sampler, rng = tj.Sampler(locomotion(), TRANSITIONS), np.random.default_rng(0)
    arrays = sampler[:]

    def index() -> object:
        rows = rng.integers(ROWS, size=BATCH)
        return {name: array[rows] for name, array in arrays.items()}

    ways = {"Sampler": partial(sampler.sample, BATCH), "NumPy's indexing": index}
    if importlib.util.find_spec("stable_baselines3"):
        from stable_baselines3.common.buffers import ReplayBuffer

        buffer = ReplayBuffer(ROWS, gym.spaces.Box(0, 1, (17,)), gym.spaces.Box(0, 1, (6,)), "cpu")
        fields = (buffer.observations, buffer.actions, buffer.rewards, buffer.dones, buffer.next_observations)
        for field, name in zip(fields, TRANSITIONS, strict=True):
            field[:, 0] = arrays[name]
        buffer.full = True
        ways["SB3's ReplayBuffer"] = partial(buffer.sample, BATCH)
    compare("256 transitions of 1M", ways)


def sequences(length: int = 16) -> None:
    steps = locomotion().drop("final_state")
    sampler = tj.Sampler(steps, dict.fromkeys(["state", "action", "reward"], range(length)), pad=None)
    ways: dict[str, Callable[[], object]] = {"Sampler": partial(sampler.sample, BATCH)}
    if importlib.util.find_spec("torchrl"):
        import torch
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

        torch.set_num_threads(1)
        slices = SliceSampler(slice_len=length, traj_key="episode", cache_values=True)
        buffer = ReplayBuffer(storage=LazyTensorStorage(ROWS), sampler=slices, batch_size=BATCH * length)
        buffer.extend(TensorDict(tj.to_numpy(steps.select("episode", "state", "action", "reward")), [ROWS]))
        ways["TorchRL's SliceSampler"] = buffer.sample
    compare("256 sequences of 16 steps", ways, calls=30)


def stacks(rows: int = 10_000) -> None:
    with scratch() as folder:
        tj.collect("ALE/Pong-v5", "random", n_steps=rows, out=folder)
        frames, rng = tj.Sampler(folder, ["state"])[:]["state"], np.random.default_rng(0)
        sampler = tj.Sampler(folder, STACKS)
        ways = {
            "Sampler": partial(sampler.sample, 32),
            "NumPy's indexing": lambda: frames[rng.integers(3, len(frames), size=32)[:, None] + np.arange(-3, 1)],
        }
        compare("32 stacks of four Pong frames", ways, calls=20)
        before, peak, held = private_memory(folder, {**STACKS, "next_state": range(-3, 1)}, None)
    for what, size in (("held", held), ("at the peak", peak)):
        report(
            f"stacks' memory over the frames' {frames.nbytes / 1e6:,.0f} MB, {what}",
            (size - before) / frames.nbytes,
            "×",
        )


def cache(gigabytes: float, width: int) -> None:
    rows = 2**27 // (4 * width + 29) // EPISODE * EPISODE
    with scratch() as folder:
        for number in range(int(np.ceil(gigabytes * 1e9 / (rows * (4 * width + 33))))):
            tj.write(locomotion(rows, width, number * rows), Path(folder, "runs"), name=f"run-{number}")
        _, peak, _ = private_memory(f"{folder}/runs", TRANSITIONS, f"{folder}/cache")
        size = sum(file.stat().st_size for file in Path(folder, "cache").rglob("*"))
    report(f"private memory to build and sample a cache of {size / 1e9:.1f} GB", peak / 1e6, "MB")


def compare(what: str, ways: dict[str, Callable[[], object]], calls: int = 200) -> None:
    times = microseconds(*ways.values(), calls=calls)
    report(f"{what}: Sampler", times[0], "µs")
    for name, taken in list(zip(ways, times, strict=True))[1:]:
        report(f"{what}: {name} over Sampler", taken / times[0], "×")


def private_memory(source: str, columns: object, folder: str | None) -> list[float]:
    """Bytes in a fresh process: after the imports, at the peak of building and sampling, and at the end."""
    program = f"from benchmarks.sampler import print_memory; print_memory({source!r}, {columns!r}, {folder!r})"
    return list(map(float, run_python("-c", program).stdout.split()))


def print_memory(source: str, columns: list[str], folder: str | None) -> None:
    def private_bytes() -> int:
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def watch() -> None:
        while not finished.wait(0.002):
            sizes.append(private_bytes())

    tj.Sampler(locomotion(EPISODE), TRANSITIONS)
    sizes, finished = [private_bytes()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    sampler = tj.Sampler(source, columns, cache=folder)
    for _ in range(500):
        sampler.sample(32)
    finished.set()
    print(sizes[0], max(sizes), private_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default all four")
    parser.add_argument("--cache-gb", type=float, default=1)
    parser.add_argument("--cache-entries", type=int, default=17, help="of a state")
    options = parser.parse_args()
    parts = {
        "transitions": transitions,
        "sequences": sequences,
        "stacks": stacks,
        "cache": partial(cache, options.cache_gb, options.cache_entries),
    }
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
