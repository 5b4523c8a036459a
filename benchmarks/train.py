"""Whole processes that train: CartPole until it is solved, or with `hopper [STEPS]`, Hopper for a million steps."""

import json
import statistics
import sys

from benchmarks.harness import report, run_python, run_trajframe, scratch

SEEDS = (0, 1, 2)
# rl-zoo's PPO schedules run over 100,000 steps.
PEER_BUDGET = {"trpo": 300_000, "ppo": 100_000}


def cartpole(algo: str) -> None:
    ours, theirs = [], []
    with scratch() as out:
        command = ("train", "--env", "CartPole-v1", "--algo", algo, "--target-return", 475, "--out", out, "--json")
        run_trajframe(*command, "--steps", 5000)  # compiles the kernels
        for seed in SEEDS:
            own = run_trajframe(*command, "--seed", seed)
            peer = run_python("-m", "benchmarks.peers", algo, "CartPole-v1", PEER_BUDGET[algo], 475, seed)
            result, (steps, mean) = json.loads(own.stdout), peer.stdout.split()
            print(f"{algo} seed {seed}: {own.seconds:.2f} s, {result['steps']:,} steps to {result['mean_return']:.0f}")
            print(f"  peer: {peer.seconds:.1f} s, {int(steps):,} steps to {float(mean):.0f}", flush=True)
            ours.append(own.seconds)
            theirs.append(peer.seconds)
    report(
        f"CartPole to 475 with {algo}, mean times",
        statistics.mean(theirs) / statistics.mean(ours),
        "×",
    )


def hopper(steps: int) -> None:
    seconds = {}
    for stepper, flags in {"Gymnasium": (), "envpool": ("--stepper", "envpool")}.items():
        with scratch() as out:
            own = run_trajframe("train", "--env", "Hopper-v5", "--steps", steps, "--out", out, "--json", *flags)
        seconds[stepper], mean = own.seconds, json.loads(own.stdout)["mean_return"]
        print(f"trajframe with {stepper}: {own.seconds:.0f} s, mean {mean:.0f}", flush=True)
    peer = run_python("-m", "benchmarks.peers", "trpo", "Hopper-v5", steps)
    print(f"sb3-contrib: {peer.seconds:.0f} s, mean {float(peer.stdout.split()[1]):.0f}")
    report(f"Hopper for {steps:,} steps", peer.seconds / seconds["Gymnasium"], "×")
    report("the same with --stepper envpool", peer.seconds / seconds["envpool"], "×")


if __name__ == "__main__":
    if sys.argv[1:2] == ["hopper"]:
        hopper(int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
    else:
        cartpole("trpo")
        cartpole("ppo")
