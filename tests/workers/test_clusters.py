"""Ray and MPI, for real. Ray probes outside addresses, so .ci/run runs these with nothing but loopback."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import COUNTER, WITH_TOY_ENVS, assert_sound, background, is_gone, wait_until
from tests.toy_envs import Counter

pytestmark = pytest.mark.cluster

COLLECT = {"env": "Pendulum-v1", "n_steps": 2000, "lanes": 4, "name": "a"}
TRAIN = {"env": "Pendulum-v1", "n_iterations": 2, "batch_steps": 1024, "lanes": 32, "data_parallel": True, "name": "b"}


def assert_as_one_process(runs, recomputed, tmp_path):
    assert_frame_equal(tj.read(runs, run="a"), tj.collect(**COLLECT, workers=1), check_exact=True)
    alone = tj.train(**TRAIN, workers=1, out=tmp_path / "alone")
    assert tj.Policy.load(runs / "b").parameters == pytest.approx(tj.Policy.load(alone).parameters, abs=1e-6)
    steps = tj.read(recomputed)
    assert steps.height == tj.read(runs).height
    assert steps["advantage"].to_numpy() == pytest.approx(steps.select(tj.gae(0.9, 0.8)).to_numpy()[:, 0])


@pytest.fixture(scope="module")
def address():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster.address
    cluster.shutdown()


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeWarning")
def test_a_two_node_ray_cluster_collects_trains_and_recomputes(address, tmp_path):
    ray, runs = {"backend": "ray", "address": address, "workers": 2}, tmp_path / "runs"
    tj.collect(**COLLECT, **ray, out=runs)
    tj.train(**TRAIN, **ray, out=runs)
    tj.recompute(runs, tmp_path / "again", gamma=0.9, lam=0.8, **ray)
    assert_as_one_process(runs, tmp_path / "again", tmp_path)


def test_a_killed_ray_worker_is_replaced_and_both_nodes_work(address, tmp_path):
    class OnANode(Counter):
        def step(self, action):
            import ray

            node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else None
            return *super().step(action)[:4], {"node": node}

    make = partial(OnANode, length=7, at={30: "die"}, once=tmp_path / "died")
    with pytest.warns(tj.TrajframeWarning, match="died"):
        steps = tj.collect(
            make, n_episodes=40, lanes=4, max_episode_steps=9, info=["node"], backend="ray", address=address
        )
    assert_sound(steps)
    assert (steps.height, steps["node"].n_unique()) == (280, 2)


def test_an_exception_on_ray_arrives_with_its_traceback(address):
    with pytest.raises(tj.TrajframeError, match=r"(?s)ZeroDivisionError.*in suffer"):
        tj.collect(partial(Counter, at={2: "raise"}), n_episodes=4, max_episode_steps=9, backend="ray", address=address)


def mpiexec(ranks):
    return (str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks))


def under_mpi(ranks, *arguments):
    command = [*mpiexec(ranks), sys.executable, "-m", "trajframe", *map(str, arguments), "--backend", "mpi"]
    return subprocess.run(command, env=WITH_TOY_ENVS, capture_output=True, text=True, timeout=180)


def test_mpi_collects_trains_and_recomputes(tmp_path):
    runs = tmp_path / "runs"
    train = ("--iterations", 2, "--batch-steps", 1024, "--lanes", 32, "--data-parallel", "--name", "b")
    for ranks, command in (
        (2, ("collect", "--env", "Pendulum-v1", "--steps", 2000, "--lanes", 4, "--name", "a", "--out", runs)),
        (4, ("train", "--env", "Pendulum-v1", *train, "--out", runs)),
        (2, ("advantages", runs, "--gamma", 0.9, "--lam", 0.8, "--out", tmp_path / "again")),
    ):
        result = under_mpi(ranks, *command, "--json")
        assert result.returncode == 0, result.stderr
        assert len(result.stdout.splitlines()) == 1
    assert_as_one_process(runs, tmp_path / "again", tmp_path)


def test_an_exception_under_mpi_ends_the_job_with_a_readable_run(tmp_path):
    result = under_mpi(2, "collect", "--env", COUNTER, "--env-arg", "at={50:'raise'}", "--out", tmp_path)
    assert (result.returncode, result.stderr.count("the simulator diverged\n")) == (2, 1)
    assert_sound(tj.read(tmp_path))


@pytest.mark.parametrize(
    ("backend", "stop"),
    [(backend, stop) for backend in ("ray", "mpi") for stop in (signal.SIGINT, signal.SIGHUP, signal.SIGKILL)],
)
def test_a_stopped_job_leaves_a_readable_run_and_no_orphans(tmp_path, backend, stop):
    options = ("--env-arg", "pause=0.01", "--steps", "1e8", "--workers", 2, "--backend", backend, "--out", tmp_path)
    with background("collect", "--env", COUNTER, *options, launcher=mpiexec(2) if backend == "mpi" else ()) as driver:
        wait_until(lambda: list(tmp_path.glob("*/*.parquet")))
        family = driver.children(recursive=True)
        # Under MPI, SIGKILL falls on a rank, SIGHUP on every rank, and SIGINT on mpiexec.
        ranks = {signal.SIGKILL: family[-1:], signal.SIGHUP: family[-2:]} if backend == "mpi" else {}
        for process in ranks.get(stop, [driver]):
            process.send_signal(stop)
        wait_until(lambda: all(map(is_gone, [driver, *family])), 30)
    assert_sound(tj.read(tmp_path))
    assert tj.runs(tmp_path)["status"].item() == ("unfinished" if stop == signal.SIGKILL else "interrupted")
