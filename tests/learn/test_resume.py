import shutil
import signal

import pytest

import trajframe as tj
from tests.running import assert_sound, background, wait_until
from trajframe.store.checkpoints import load_checkpoint


def state_of(run):
    return load_checkpoint(run / "_train" / "checkpoint.npz", dict)


@pytest.mark.parametrize("options", [{"reuse": 1}, {"algo": "ppo", "gamma_heads": 2}, {"shared_disk": True}], ids=str)
def test_a_resumed_run_goes_on_with_its_weights_optimiser_and_numbering(tmp_path, options):
    run = tj.train("Pendulum-v1", n_iterations=2, batch_steps=256, checkpoint_every=1, out=tmp_path, **options)
    files, before = {path: path.read_bytes() for path in run.glob("*.parquet")}, state_of(run)
    digest = tj.Policy.load(run).digest()
    assert tj.train(resume=run, n_iterations=4, shared_disk=options.get("shared_disk", False)) == run
    assert all(path.read_bytes() == data for path, data in files.items())
    assert tj.Policy.load(run, iteration=2).digest() == digest
    for name in ("policy_adam", "critic_adam"):
        assert state_of(run)[name]["steps"] == 2 * before[name]["steps"]
    assert tj.metrics(run)["iteration"].to_list() == [0, 1, 2, 3]
    assert_sound(steps := tj.read(run))
    assert sorted(steps["global_step"]) == list(range(1024))
    with pytest.warns(tj.TrajframeNote, match="met its goal"):
        tj.train(resume=run)
    with pytest.raises(tj.TrajframeError, match="keeps its gamma"):
        tj.train(resume=run, gamma=0.5, n_iterations=9)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_run_resumes_above_all_that_it_stored(tmp_path, stop):
    run, log = tmp_path / "a", tmp_path / "a" / "_train" / "metrics.jsonl"
    command = (
        "train",
        "--env",
        "CartPole-v1",
        "--steps",
        "1e9",
        "--checkpoint-every",
        7,
        "--out",
        tmp_path,
        "--name",
        "a",
    )
    with background(*command) as process:
        wait_until(lambda: list(run.glob("*.parquet")) if stop == signal.SIGKILL else log.exists())
        with pytest.raises(tj.TrajframeError, match="locked"):
            tj.train(resume=run)
        process.send_signal(stop)
        assert process.wait(60) == (130 if stop == signal.SIGINT else -9)
    before, logged = tj.read(run), tj.metrics(run)
    if stop == signal.SIGINT:
        assert sorted(before["global_step"]) == list(range(before.height))
        assert before.height >= logged["global_step"].max()
    with log.open("a") as file:
        file.write('{"iteration": 99999, "glo')
    tj.train(resume=run, n_steps=logged["global_step"].max() + 10_000)
    assert_sound(steps := tj.read(run))
    for column in ("iteration", "episode", "global_step"):
        assert steps[column][before.height :].min() > before[column].max()
    assert tj.metrics(run)["iteration"].diff().min() >= 1
    assert tj.runs(run)["status"].item() == "finished"


@pytest.fixture(scope="module")
def light_run(tmp_path_factory):
    options = {"env_args": {"g": 2.0}, "max_episode_steps": 20, "tags": {"size": (1, 2)}, "batch_steps": 64}
    return tj.train("Pendulum-v1", n_iterations=1, out=tmp_path_factory.mktemp("runs"), **options)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"env_args": {"g": 1.0}}, "env_args"),
        ({"env_args": {"render_mode": "rgb_array"}}, "env_args"),
        ({"env_args": {"max_episode_steps": 7}}, "max_episode_steps"),
        ({"max_episode_steps": 7}, "max_episode_steps"),
        ({"seed": 1}, "seed"),
        ({"tags": {"size": 3}}, "tags"),
        ({"group": "other"}, "group"),
    ],
    ids=str,
)
def test_a_resumed_run_refuses_another_task_or_label(light_run, change, name):
    with pytest.raises(tj.TrajframeError, match=f"keeps its {name}"):
        tj.train(resume=light_run, n_iterations=2, **change)
    assert tj.metrics(light_run).height == 1


def test_a_resumed_run_may_be_given_its_own_arguments_again(light_run, tmp_path):
    run = shutil.copytree(light_run, tmp_path / light_run.name)
    same = {"env_args": {"g": 2}, "max_episode_steps": 20, "tags": {"size": (1, 2)}, "batch_steps": 64, "seed": 0}
    tj.train("Pendulum-v1", resume=run, n_iterations=2, **same)
    assert tj.metrics(run).height == 2
