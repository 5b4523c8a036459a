"""Each fault is planted in a sound run, and must be the only thing found."""

import itertools
import shutil
import warnings

import gymnasium as gym
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import trajframe as tj
from tests.analysis.tables import counting, store
from tests.rollout.test_masks import TAXI
from trajframe.store.info import Footer
from trajframe.store.writer import write_part

HERE = (pl.col("episode") == 3) & (pl.col("step") == 2)
CARTPOLE = gym.make("CartPole-v1")
POLICY = tj.Policy.new(CARTPOLE.observation_space, CARTPOLE.action_space, head_gain=1)


@pytest.fixture(scope="module")
def sound():
    return tj.collect("CartPole-v1", POLICY, critic=tj.Critic.new(CARTPOLE.observation_space), n_episodes=30)


def found(steps, **options):
    table = tj.check(steps, **options)
    assert table["remedy"].null_count() == 0
    return table.select("severity", "finding", "episode", "step", "count").rows()


def kinds(steps, **options):
    return [row[:2] for row in found(steps, **options)]


def put(steps, where=HERE, **values):
    changed = (
        pl.when(where).then(pl.lit(x, steps.schema[name])).otherwise(name).alias(name) for name, x in values.items()
    )
    return steps.with_columns(changed)


PLANTS = {
    "hole": lambda steps: steps.filter(~HERE),
    "repeated_key": lambda steps: pl.concat([steps, steps.filter(HERE)]),
    "not_finite reward": lambda steps: put(steps, reward=np.inf),
    "not_finite value": lambda steps: put(steps, value=np.nan),
    "null": lambda steps: put(steps, reward=None),
    "flags_disagree": lambda steps: put(steps, terminated=True),
    "state_jump final": lambda steps: put(steps, final_state=[0.0] * 4),
    "state_jump next": lambda steps: put(steps.with_columns(tj.next_state()), next_state=[0.0] * 4),
    "positive_logprob": lambda steps: put(steps, logprob=0.5),
    "outside_space": lambda steps: put(steps, action=2),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_error_is_found_at_its_place_in_any_row_order(sound, plant):
    steps, expected = PLANTS[plant](sound), [("error", plant.split()[0], 3, 2, 1)]
    assert found(steps, env="CartPole-v1") == expected
    assert found(steps.sample(fraction=1, shuffle=True, seed=0).lazy(), env="CartPole-v1") == expected


def test_nan_is_found_inside_nested_states(sound):
    steps = put(sound, state=[0, np.nan, 0, 0]).drop("final_state")
    for state in (pl.col("state"), pl.col("state").arr.to_list(), pl.struct(inner="state", cell="step")):
        assert found(steps.with_columns(state=state)) == [("error", "not_finite", 3, 2, 1)]
    at_end = (pl.col("episode") == 3) & pl.col("done")
    assert [row[1:3] for row in found(put(sound, at_end, final_state=[0, 0, np.inf, 0]))] == [("not_finite", 3)]
    assert found(put(sound, pl.col("terminated"), final_value=np.nan)) == []


def test_steps_after_done_are_counted(sound):
    later = sound.filter(episode=3).height - 3
    assert found(put(sound, done=True, terminated=True)) == [("error", "step_after_done", 3, 3, later)]


def test_a_missing_head_or_tail_is_no_fault(sound):
    assert found(sound[3:-3]) == []


def test_a_truncation_needs_a_final_value_if_there_are_values():
    steps = tj.collect("Pendulum-v1", n_episodes=3, max_episode_steps=5)
    assert found(put(steps, pl.col("episode") > 0, final_value=None)) == [("warning", "no_final_value", 1, 4, 2)]
    assert found(steps.drop("value", "final_value")) == []


def test_time_limits_recorded_as_terminations(tmp_path):
    steps = tj.collect("Pendulum-v1", "random", n_episodes=4, max_episode_steps=50)
    wrong = steps.with_columns(terminated="done", truncated=False)
    assert found(store(wrong, tmp_path, "a", max_episode_steps=50)) == [
        ("error", "time_limit_as_termination", 0, 49, 4)
    ]
    assert kinds(wrong, time_limit=50) == [("error", "time_limit_as_termination")]
    for unsure in (wrong, steps.select("reward", "done"), steps.with_columns(terminated="done")):
        assert found(unsure) == [("warning", "time_limit_as_termination", 0, 49, 4)]


@pytest.mark.parametrize(
    ("lengths", "is_suspect"),
    [([12, 37, 30, 37, 37, 37], True), ([37] * 6, False), ([3] * 20, False), ([35, 36, 36, 36, 37, 37, 37], False)],
)
def test_only_a_pile_at_the_greatest_length_suggests_an_unknown_limit(lengths, is_suspect):
    assert kinds(counting(lengths)) == [("warning", "time_limit_as_termination")] * is_suspect


def test_a_stored_run_is_held_to_its_own_spaces(sound, tmp_path):
    stored = tj.collect("CartPole-v1", n_episodes=5, out=tmp_path, name="a").collect()
    part = next((tmp_path / "a").iterdir())
    footer = Footer.decode(pq.read_metadata(part).metadata[b"trajframe"], part)
    part.unlink()
    write_part(part, put(stored, state=[0, 0, 9, 0], action=-1).to_arrow(), footer)
    table = tj.check(tmp_path)
    assert table.select("severity", "episode", "step", "file").rows() == [
        (s, 3, 2, str(part)) for s in ("error", "warning")
    ]
    assert table["message"][1].startswith("state[2] is 9, outside its space (-0.418879 to 0.418879)")
    assert "shape" in tj.check(sound.drop("action"), env="Acrobot-v1")["message"].item()


def test_parts_of_a_tuple_are_held_to_their_spaces():
    steps = tj.collect("Blackjack-v1", "random", n_episodes=5, max_episode_steps=30)
    wrong = steps.with_columns(pl.col("state").struct.with_fields(pl.field("1") + 11)).drop("final_state")
    assert tj.check(wrong, env="Blackjack-v1")["message"].item().startswith("state.1 is")


def test_a_density_above_one_and_an_unclipped_action_are_sound():
    steps = put(tj.collect("Pendulum-v1", n_episodes=4, max_episode_steps=5), logprob=2.0, action=[7.0])
    assert found(steps, env="Pendulum-v1") == []


def naive_recording(env, lanes, steps):
    """What a loop that knows nothing of autoreset records, lane after lane."""
    envs, rows = gym.make_vec(env, lanes, vectorization_mode="sync"), []
    state, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        following, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        columns = {"state": state, "reward": reward, "terminated": terminated, "truncated": truncated}
        rows.append(pl.DataFrame({"lane": range(lanes), **columns, "next_state": following}))
        state = following
    ended = (pl.col("terminated") | pl.col("truncated")).shift(fill_value=False)
    table = pl.concat(rows).sort("lane", maintain_order=True)
    return table.with_columns(episode=1000 * pl.col("lane") + ended.cum_sum().over("lane"))


@pytest.mark.parametrize(("env", "lanes", "steps"), [("CartPole-v1", 3, 120), ("FrozenLake-v1", 1, 200)])
def test_autoreset_rows_are_found_by_their_states(env, lanes, steps):
    table = naive_recording(env, lanes, steps)
    fakes = table.filter(pl.col("episode") % 1000 > 0).group_by("episode").len().filter(pl.col("len") > 1)
    assert found(table) == [("error", "autoreset_row", 1, 0, fakes.height)]


def test_autoreset_rows_are_suspected_from_either_states_or_rewards_alone():
    table = naive_recording("CartPole-v1", 1, 300).drop("next_state")
    for clues in (table.drop("state"), table.with_columns(reward=0.0)):
        assert [row[:4] for row in found(clues)] == [("warning", "autoreset_row", 1, 0)]


def test_a_first_step_that_never_pays_is_no_autoreset_row(sound):
    assert found(sound.with_columns(reward="step")) == found(sound.with_columns(reward=0)) == []


def test_logprobs_are_compared_with_the_policy(sound, tmp_path):
    assert found(sound, policy=POLICY) == []
    assert found(put(sound, logprob=-3), policy=POLICY.save(tmp_path / "p.npz")) == [("error", "other_policy", 3, 2, 1)]
    other = tj.Policy.new(CARTPOLE.observation_space, CARTPOLE.action_space, seed=1)
    assert kinds(sound, policy=other) == [("error", "other_policy")]
    assert kinds(sound, policy=tj.Policy.new(spaces.Box(0, 1, (7,)), spaces.Discrete(2))) == [("error", "other_policy")]
    assert kinds(sound.drop("logprob"), policy=POLICY) == [("note", "policy_unchecked")]


def test_a_training_run_is_compared_iteration_by_iteration(tmp_path):
    run = tj.train("CartPole-v1", n_steps=2000, batch_steps=500, checkpoint_every=1, out=tmp_path, name="a")
    assert found(run, policy=run) == []
    steps = tj.read(run)
    assert found(put(steps, logprob=-3), policy=run) == [("error", "other_policy", 3, 2, 1)]
    for one in (run / "_train" / "checkpoint-000002.npz", tj.Policy.load(run, iteration=2)):
        assert kinds(steps, policy=one) == [("note", "policy_unchecked")]
    assert kinds(steps, policy=POLICY) == [("error", "other_policy")]
    for kept in run.glob("_train/checkpoint-*.npz"):
        kept.unlink()
    assert "in 0 of" in tj.check(run, policy=run)["message"].item()


def test_damaged_files_are_named_and_the_rest_is_still_checked(sound, tmp_path):
    flipped, cut = (store(sound, tmp_path, name) / "part-000000.parquet" for name in "ab")
    store(put(sound, reward=np.nan), tmp_path, "c")
    chunk = pq.read_metadata(flipped).row_group(0).column(3)
    content = bytearray(flipped.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 1
    flipped.write_bytes(content)
    cut.write_bytes(content[:-100])
    assert sorted(tj.check(tmp_path).select("finding", "file").rows()) == [
        ("not_finite", str(tmp_path / "c" / "part-000000.parquet")),
        ("unreadable", str(flipped)),
        ("unreadable", str(cut)),
    ]


def test_keys_are_checked_across_a_runs_files(sound, tmp_path):
    first = store(sound, tmp_path, "a") / "part-000000.parquet"
    shutil.copy(first, first.with_name("part-000002.parquet"))
    assert found(tmp_path) == [
        ("error", "repeated_key", 0, 0, sound.height),
        ("warning", "missing_file", None, None, 1),
    ]


def test_an_episode_may_go_on_in_the_next_file(sound, tmp_path):
    for number, rows in enumerate(sound.iter_slices(101)):
        rows.write_parquet(tmp_path / f"{number}.parquet")
    assert found(tmp_path) == []


def test_two_runs_of_one_name(sound, tmp_path):
    for folder in "xy":
        store(sound, tmp_path / folder, "a")
    assert kinds(tmp_path) == [("error", "repeated_run")]


def test_tables_that_lack_what_steps_need(sound):
    assert kinds(sound.drop("reward")) == kinds(sound.select("reward")) == [("error", "missing_column")]
    assert kinds(sound.cast({"done": pl.String})) == [("error", "wrong_type")]
    assert kinds(put(sound, step=None)) == [("error", "null"), ("error", "hole")]
    assert kinds(sound.clear()) == [("warning", "no_rows")]


def test_episodes_may_be_named_by_text(sound):
    named = sound.filter(~HERE).with_columns(episode=pl.format("e{}", "episode"))
    assert tj.check(named)["message"].item().endswith("(first in episode 'e3')")


class Anything(gym.Env):
    """Samples its states, and pays nothing until it ends."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        ends = self.np_random.random() < 0.2
        return self.observation_space.sample(), float(ends), ends, False, {}


SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[5, -1]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(0, 255, (4, 4, 3), np.uint8),
    spaces.Box(-1, 1, ()),
    spaces.Text(5),
    spaces.Dict(goal=spaces.Box(0, 1, (2,)), rest=spaces.Tuple([spaces.Discrete(2), spaces.Text(3)])),
    spaces.Sequence(spaces.Box(0, 1, (2,))),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_a_sound_run_in_any_space_gets_no_finding(space, tmp_path):
    tj.collect(lambda: Anything(space), "random", n_episodes=40, max_episode_steps=8, out=tmp_path)
    assert found(tmp_path) == []


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
@pytest.mark.parametrize(
    "env",
    [
        *("CartPole-v1", "Pendulum-v1", "MountainCarContinuous-v0", "Acrobot-v1"),
        *("FrozenLake-v1", TAXI, "Blackjack-v1", "Hopper-v5", "Pong-ram-v0"),
    ],
)
def test_a_sound_run_of_a_real_environment_gets_no_finding(env, tmp_path):
    steps = tj.collect(env, n_episodes=12, max_episode_steps=30, lanes=1, out=tmp_path)
    assert found(tmp_path) == found(steps) == []


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
def test_other_tools_files_are_checked_past_one_that_cannot_be_read(tmp_path):
    (tmp_path / "log.csv").write_text("obs,gain,done\n0.5,1,0\n0.6,inf,1\n")
    assert found(tmp_path, columns={"reward": "gain"}) == [("error", "not_finite", 0, 1, 1)]
    (tmp_path / "buffer.npz").write_bytes(b"PK\x03\x04 cut short")
    table = tj.check(tmp_path, columns={"reward": "gain"})
    assert table.select("finding", "file").rows() == [
        ("unreadable", str(tmp_path / "buffer.npz")),
        ("not_finite", str(tmp_path / "log.csv")),
    ]


def test_a_folder_with_no_rollouts_is_a_mistake_and_not_a_clean_bill(tmp_path):
    with pytest.raises(tj.TrajframeError, match="no runs are in"):
        tj.check(tmp_path)


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
@pytest.mark.parametrize(
    ("row", "finding"),
    [
        ("0,3,2.5,1,0,3.5", "hole"),
        ("0,1,1.5,1,0,2.5", "repeated_key"),
        ("0,2,2.5,1,1,3.5\n0,3,3.5,0,0,0.5", "step_after_done"),
        ("0,2,9.5,1,1,3.5", "state_jump"),
    ],
)
def test_a_fault_has_one_name_in_another_tools_file_and_in_its_table(tmp_path, row, finding):
    log = tmp_path / "log.csv"
    log.write_text(f"episode,step,obs,rew,done,next_obs\n0,0,0.5,1,0,1.5\n0,1,1.5,1,0,2.5\n{row}\n")
    assert kinds(log) == kinds(pl.read_csv(log)) == kinds(pl.read_csv(log).to_pandas()) == [("error", finding)]


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
def test_a_findings_kind_does_not_come_from_the_words_in_a_message(tmp_path):
    folder = tmp_path / "already has a row. within an episode"
    folder.mkdir()
    (folder / "buffer.npz").write_bytes(b"PK\x03\x04 cut short")
    assert kinds(folder) == [("error", "unreadable")]


@pytest.mark.parametrize(
    "plant",
    [
        PLANTS["state_jump next"],
        lambda steps: put(steps, pl.col("episode") < 2, value=None),
        lambda steps: naive_recording("CartPole-v1", 1, 150).with_columns(run=pl.lit("a")),
    ],
    ids=["state_jump", "null", "autoreset_row"],
)
def test_where_a_run_is_cut_into_files_does_not_change_the_findings(sound, tmp_path, plant):
    steps = plant(sound).head(150)
    steps = steps.with_columns(step=pl.int_range(pl.len()).over("episode"))
    cuts = [0, *steps.select((pl.col("step") == 3).arg_true()).to_series(), steps.height]
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        steps[start:stop].write_parquet(tmp_path / f"{number}.parquet")
    assert found(tmp_path) == found(steps) != []


def test_a_flipped_bit_in_a_footer_is_never_a_traceback(sound, tmp_path):
    part = store(sound.head(40), tmp_path, "a") / "part-000000.parquet"
    content = part.read_bytes()
    length = int.from_bytes(content[-8:-4], "little")
    for place in np.random.default_rng(0).integers(8 * length, size=40):
        damaged = bytearray(content)
        damaged[-9 - place // 8] ^= 1 << place % 8
        part.write_bytes(damaged)
        assert tj.check(tmp_path)["remedy"].null_count() == 0


def test_remedies_speak_the_callers_language(sound, tmp_path, cli):
    sound.drop("logprob", "value").with_columns(terminated="done", truncated=False).write_parquet(
        tmp_path / "a.parquet"
    )
    longest = tj.episodes(sound)["length"].max()
    assert "time_limit=N" in tj.check(tmp_path, time_limit=longest)["remedy"].item()
    assert "--time-limit N" in cli("check", tmp_path, "--time-limit", longest, "--json").stdout


def test_a_time_limit_is_used_on_a_stored_run_without_a_note(tmp_path):
    run = store(counting([7] * 4), tmp_path, "a")
    with warnings.catch_warnings(action="error"):
        assert kinds(run, time_limit=7) == [("error", "time_limit_as_termination")]


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
def test_a_broken_log_does_not_hide_the_faults_of_its_neighbours(tmp_path):
    head = "episode,step,obs,reward,done\n"
    (tmp_path / "log-0.csv").write_text(head + "0,0,0.5,1,0\n0,2,0.5,1,1\n")
    (tmp_path / "log-1.csv").write_text(head + "1,0,0.5,inf,0\n1,1,0.5,1,1\n")
    assert sorted(tj.check(tmp_path).select("finding", "file").rows()) == [
        ("hole", str(tmp_path / "log-0.csv")),
        ("not_finite", str(tmp_path / "log-1.csv")),
    ]


def test_an_episode_longer_than_its_time_limit_is_found():
    assert found(counting([3, 6, 2, 5]), time_limit=4) == [("error", "beyond_time_limit", 1, 4, 2)]
