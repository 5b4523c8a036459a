"""Replayed episodes against their stored states, and against what the loop itself saw."""

import json

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from PIL import Image

import trajframe as tj
from tests.running import ROOT


def last_episode(source):
    return tj.episodes(tj.read(source)).filter("complete")["episode"].max()


def play(env, episodes, each_state=lambda: None, **reset):
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=None if episode else 3, **reset)
        each_state()
        done = False
        while not done:
            done = any(env.step(env.action_space.sample())[2:4])
            each_state()
    env.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Pendulum-v1", {"env_args": {"g": 4.0}}),
        ("Acrobot-v1", {"max_episode_steps": 40}),
        ("FrozenLake-v1", {"env_args": {"desc": ["SFFF", "FFFF", "FFFH", "FFFG"]}}),
        ("Blackjack-v1", {"max_episode_steps": 30}),
        ("Hopper-v5", {"env_args": {"healthy_z_range": (0.5, float("inf"))}}),
        ("ALE/Seaquest-v5", {"env_args": {"obs_type": "ram", "frameskip": (2, 5)}, "max_episode_steps": 150}),
    ],
)
def test_early_and_late_episodes_come_again_exactly(env, options, tmp_path):
    tj.collect(env, n_episodes=6, lanes=2, workers=1, out=tmp_path, **options)
    lengths = tj.episodes(tj.read(tmp_path))["length"]
    for episode in (0, 5):
        shown = tj.replay(tmp_path, episode=episode)
        assert (shown.method, shown.max_state_error, shown.parts_at) == ("environment", 0, None)
        assert shown.steps == lengths[episode]


@pytest.mark.slow
def test_drawing_lunar_lander_does_not_change_it(tmp_path):
    pytest.importorskip("Box2D")
    tj.collect("LunarLander-v3", n_episodes=6, lanes=2, workers=1, out=tmp_path, env_args={"enable_wind": True})
    shown = tj.replay(tmp_path, episode=5)
    assert shown.max_state_error == 0
    assert sum(1 for _ in shown.frames()) == shown.steps + 1


def test_a_released_cartpole_run_is_drawn_from_its_states():
    run = tj.runs(ROOT / "data").filter(env="CartPole-v1")["run"][0]
    shown = tj.replay(ROOT / "data", run=run, episode="best")
    assert (shown.method, shown.steps, shown.parts_at) == ("states", 500, None)
    assert shown.max_state_error < 1e-6


def test_snapshots_survive_training_and_advantages(tmp_path):
    run = tj.train("Pendulum-v1", out=tmp_path / "runs", n_steps=2500, batch_steps=500, lanes=2, workers=1)
    copy = tj.recompute(run, tmp_path / "copy")
    for source in (run, copy):
        shown = tj.replay(source, episode=last_episode(source))
        assert (shown.method, shown.max_state_error) == ("environment", 0)


def test_the_frames_are_those_that_the_loop_saw(tmp_path):
    env, seen = tj.Recorder(gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=4), tmp_path), []
    play(env, 3, lambda: seen.append(env.render()), options={"x_init": 0.5})
    assert np.array_equal(list(tj.replay(tmp_path, episode=2).frames()), seen[-5:])


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_a_vector_environments_lanes_are_replayed(mode, autoreset, tmp_path):
    options = {"autoreset_mode": gym.vector.AutoresetMode(autoreset)} | (
        {"context": "spawn"} if mode == "async" else {}
    )
    with tj.Recorder(gym.make_vec("FrozenLake-v1", 2, mode, vector_kwargs=options), tmp_path) as env:
        env.reset(seed=1)
        env.action_space.seed(1)
        for _ in range(60):
            env.step(env.action_space.sample())
    episodes = tj.read(tmp_path)["episode"].unique()
    assert len(episodes) > 8
    assert [tj.replay(tmp_path, episode=episode).parts_at for episode in episodes] == [None] * len(episodes)


@pytest.mark.slow
def test_stable_baselines3s_episodes_are_replayed(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    sb3.A2C("MlpPolicy", "Pendulum-v1", seed=0, n_steps=200).learn(600, callback=tj.SB3Recorder(tmp_path))
    shown = [tj.replay(tmp_path, episode=episode) for episode in range(3)]
    assert [(each.method, each.max_state_error) for each in shown] == [("environment", 0)] * 3


class Gust(gym.Wrapper):
    """Pushes the pendulum in its third step."""

    def step(self, action):
        if self.get_wrapper_attr("_elapsed_steps") == 2:
            self.unwrapped.state[1] += 0.5
        return super().step(action)


def gusty():
    return Gust(gym.make("Pendulum-v1", max_episode_steps=6))


def test_it_says_where_the_states_part_and_shows_nothing_after_that(tmp_path, cli):
    play(tj.Recorder(gusty(), tmp_path / "runs"), 2)
    with pytest.warns(tj.TrajframeWarning, match="part from the stored ones at step 3, and differ by up to 0.5"):
        assert len(list(tj.replay(tmp_path / "runs", episode=1).frames())) == 3
    assert json.loads(cli("replay", "runs", "--episode", 1, "--json", status=1).stdout)["parts_at"] == 3
    whole = tj.replay(tmp_path / "runs", episode=1, env=gusty)
    assert (whole.max_state_error, len(list(whole.frames()))) == (0, 7)


def test_images_are_shown_as_they_are_where_no_environment_gives_them(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 3, 64, 32), dtype=np.uint8)
    steps = pl.DataFrame({"state": images, "action": [0] * 3, "reward": [1.0] * 3, "done": [False, False, True]})
    shown = tj.replay(tj.write(steps, tmp_path), episode=0)
    assert shown.method == "images"
    assert np.array_equal([frame[::4, ::4] for frame in shown.frames()], np.moveaxis(images, 1, -1))


def test_the_command_ranks_complete_episodes_of_every_run(tmp_path, cli):
    for seed in (0, 1):
        tj.collect("CartPole-v1", n_episodes=4, seed=seed, out=tmp_path / "runs")
    episodes = tj.episodes(tj.read(tmp_path / "runs"))
    shown = json.loads(cli("replay", "runs", "--episode", "worst", "--video", "worst.gif", "--json").stdout)
    assert shown["steps"] == shown["episode_return"] == episodes["episode_return"].min()
    assert episodes.filter(run=shown["run"], episode=shown["episode"])["length"].item() == shown["steps"]
    with Image.open(tmp_path / "worst.gif") as gif:
        assert gif.size == (600, 400)
    assert tj.replay(tmp_path / "runs", episode="best").episode_return == episodes["episode_return"].max()
    assert "--run" in cli("replay", "runs", "--episode", 0, status=2).stderr


def test_a_notebook_shows_an_animation_and_the_runs_name_as_text():
    steps = tj.collect("CartPole-v1", n_episodes=1).with_columns(run=pl.lit('<b>"'))
    page = tj.replay(steps, episode=0)._repr_html_()
    assert "data:image/gif;base64,R0lG" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("change", "episode", "message"),
    [
        (lambda steps: steps, 9, "no episode 9. Its episodes lie between 0 and 1"),
        (lambda steps: steps, "longest", "number, best or worst"),
        (lambda steps: steps.filter(pl.col("step") != 2), 0, "has a hole"),
        (lambda steps: steps.filter(pl.col("step") < 2), "best", "no complete episode"),
        (lambda steps: steps.drop("env"), 0, "do not name their environment"),
        (lambda steps: steps.with_columns(env=pl.lit("this:Env-v0")), 0, "would import code"),
        (lambda steps: steps.with_columns(env=pl.lit("Pendulum-v1")), 0, "the stored state has shape"),
        (lambda steps: steps, 0, "pass the runs' folder"),
    ],
)
def test_what_cannot_be_replayed_is_refused(change, episode, message):
    steps = tj.collect("Hopper-v5", n_episodes=2, lanes=1, workers=1)
    with pytest.raises(tj.TrajframeError, match=message):
        tj.replay(change(steps), episode=episode)


def test_untouched_episodes_replay_after_being_trimmed_merged_and_converted(tmp_path):
    for name, gravity in {"earth": 10.0, "moon": 1.6}.items():
        tj.collect("Pendulum-v1", n_episodes=3, env_args={"g": gravity}, out=tmp_path / "runs", name=name)
    episode, step = pl.col("episode"), pl.col("step")
    steps = tj.trim(tj.read(tmp_path / "runs"), (episode == 0) | ((episode == 1) == (step < 50)))
    once = tj.write(steps, tmp_path, name="once", info=tmp_path / "runs")
    twice = tj.write(tj.read(once).filter(episode > 0), tmp_path, name="twice", info=once)
    for run in (once, tj.convert(twice, tmp_path / "copy")):
        for number, length in {1: 50, 3: 200, 4: 50}.items():
            shown = tj.replay(run, episode=number)
            assert (shown.method, shown.steps, shown.max_state_error) == ("environment", length, 0)
    assert tj.replay(once, episode=2).method == "states"  # its head was cut, so the reset is not its own
