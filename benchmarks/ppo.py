"""PPO on CartPole for 76,800 steps, against rejax and rlox with the same batch, epochs and networks.

python -m benchmarks.ppo PYTHON, where PYTHON is the interpreter of an environment made with
pip install rejax gymnax==0.0.9 torch rlox gymnasium
trajframe stores every step, and the peers store none.
"""

import json
import sys
from functools import partial

import trajframe as tj
from benchmarks.compiled_peers import BATCH, EPOCHS, LANES, MINIBATCHES, RATE, STEPS
from benchmarks.harness import best_seconds, report, run_python, run_trajframe, scratch

# The peers give the critic as many passes as the policy, where our tuned settings give it fewer.
SETTINGS = {
    "algo": "ppo",
    "lanes": LANES,
    "batch_steps": BATCH,
    "epochs": EPOCHS,
    "critic_epochs": EPOCHS,
    "minibatches": MINIBATCHES,
    "learning_rate": RATE,
}


def main(python: str) -> None:
    with scratch() as out:
        train = partial(tj.train, "CartPole-v1", n_steps=STEPS, out=out, **SETTINGS)
        mean_return, warm = tj.evaluate(train())["mean_return"], best_seconds(train, 3)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        whole = run_trajframe("train", "--env", "CartPole-v1", "--steps", STEPS, "--out", out, *flags).seconds
    print(f"trajframe: {warm:.2f} s warm, {whole:.2f} s as a process, return {mean_return:.0f}", flush=True)
    for peer in ("rejax", "rlox"):
        run_peer = partial(run_python, "-m", "benchmarks.compiled_peers", peer, python=python)
        result, process = json.loads(run_peer(3).stdout), run_peer(0).seconds
        print(f"{peer}: {result['warm']:.2f} s warm, {process:.2f} s as a process, return {result['mean_return']:.0f}")
        report(f"  our speed over {peer}, both warm", result["warm"] / warm, "×")
        report(f"  our speed over {peer}, as whole processes", process / whole, "×")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else sys.executable)
