import imageio.v3 as iio
import pytest

import trajframe as tj
from tests.toy_envs import Counter
from trajframe.store.checkpoints import load_checkpoint, save_checkpoint


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"env_args": {"sutton_barto_reward": True}, "max_episode_steps": 6}
    return tj.train("CartPole-v1", n_steps=200, out=tmp_path_factory.mktemp("runs"), **options)


def test_it_remakes_the_environment_as_it_was_trained_on(run):
    result = tj.evaluate(run, n_episodes=25)
    assert (result["episodes"], result["mean_length"], result["mean_return"]) == (25, 6, 0)
    assert tj.evaluate(run, env_args={"sutton_barto_reward": False})["mean_return"] == 6
    assert tj.evaluate(tj.Policy.load(run), "CartPole-v1")["mean_length"] > 6


def test_an_environment_made_by_a_function_must_be_given_again(tmp_path):
    run = tj.train(Counter, n_steps=50, out=tmp_path, max_episode_steps=2)
    with pytest.raises(tj.TrajframeError, match="Give it with env="):
        tj.evaluate(run)
    assert tj.evaluate(run, Counter)["returns"] == [2] * 20


def test_a_stored_id_is_never_imported(run, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    sections = load_checkpoint(run / "_train" / "checkpoint.npz", dict)
    sections["task"]["id"] = "planted:CartPole-v1"
    with pytest.raises(tj.TrajframeError, match="would import code"):
        tj.evaluate(save_checkpoint(tmp_path / "planted.npz", sections))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["episode.gif", "episode.mp4"])
def test_a_video_shows_the_episode_with_no_display(run, tmp_path, monkeypatch, name):
    monkeypatch.delenv("DISPLAY", raising=False)
    tj.evaluate(run, video=tmp_path / name)
    frames = iio.imread(tmp_path / name, index=None)
    assert frames.shape[1:3] == (400, 600)
    assert (frames[0] != frames[-1]).any()


def test_it_names_the_run_that_it_found_in_a_folder(run):
    assert tj.evaluate(run.parent, n_episodes=1)["run"] == run.name
    assert tj.evaluate("random", "CartPole-v1", n_episodes=1)["run"] is None
