import warnings
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from pytest import approx

import trajframe as tj
from tests.estimators import reference
from tests.estimators.reference import each_row, episode, random_run, tables, unit

pytestmark = pytest.mark.filterwarnings("ignore:.*(stands in|cut off|final values lie inside)")
close = partial(assert_allclose, rtol=1e-9, atol=1e-9)
gammas = st.one_of(unit, st.just("discount"))
KEY = ["run", "episode", "step"]


def of(steps, expression):
    return steps.select(expression).to_series().to_numpy()


def everything(gamma=0.9):
    return [
        tj.gae(gamma, 0.8),
        tj.returns(gamma, bootstrap=True),
        tj.td_error(gamma),
        tj.lambda_returns(gamma, 0.8),
        tj.nstep_returns(3, gamma),
        tj.vtrace(gamma, target_logprob=pl.col("logprob") / 2),
        tj.geometric_cumsum("reward", gamma).alias("sum"),
    ]


@given(tables(), gammas, unit)
def test_gae_and_its_kin_match_their_definitions(steps, gamma, lam):
    expected = each_row(steps, partial(reference.gae, gamma=gamma, lam=lam))
    close(of(steps, tj.gae(gamma, lam)), expected)
    close(of(steps, tj.lambda_returns(gamma, lam)), expected + steps["value"].to_numpy())
    close(of(steps, tj.td_error(gamma)), each_row(steps, lambda future: reference.gae(future[:1], gamma, 1)))


@given(tables(), gammas, st.booleans())
def test_returns_run_through_batch_cuts(steps, gamma, bootstrap):
    expected = each_row(steps, partial(reference.returns, gamma=gamma, bootstrap=bootstrap), cuts=False)
    close(of(steps, tj.returns(gamma, bootstrap=bootstrap)), expected)
    if not bootstrap:
        close(of(steps, tj.geometric_cumsum("reward", gamma)), expected)


@given(tables(), gammas, st.integers(1, 9))
def test_nstep_returns_match_their_definition(steps, gamma, n):
    expected = each_row(steps, lambda future: reference.returns(future[:n], gamma, bootstrap=True))
    close(of(steps, tj.nstep_returns(n, gamma)), expected)


@given(tables(), gammas, unit, st.sampled_from([0.7, 1, np.inf]), st.sampled_from([0.5, 1, 2]))
def test_vtrace_matches_its_definition(steps, gamma, lam, rho_max, c_max):
    options = {"lam": lam, "rho_max": rho_max, "c_max": c_max}
    found = steps.select(tj.vtrace(gamma, **options)).unnest("vtrace").select("value_target", "advantage")
    close(found.to_numpy(), each_row(steps, partial(reference.vtrace, gamma=gamma, **options)))


@given(tables(), unit, unit)
def test_identities_between_estimators(steps, gamma, lam):
    steps = steps.drop("iteration")
    value, whole, td = (
        steps["value"].to_numpy(),
        of(steps, tj.returns(gamma, bootstrap=True)),
        of(steps, tj.td_error(gamma)),
    )
    close(of(steps, tj.gae(gamma, 0)), td)
    close(of(steps, tj.gae(gamma, 1)), whole - value)
    close(of(steps, tj.nstep_returns(1, gamma)), td + value)
    close(of(steps, tj.nstep_returns(10**12, gamma)), whole)
    on_policy = tj.vtrace(gamma, target_logprob="logprob", lam=lam).struct
    close(of(steps, on_policy.field("value_target")), of(steps, tj.lambda_returns(gamma, lam)))
    close(of(steps, on_policy.field("advantage")), of(steps, tj.gae(gamma, lam)))


@given(tables(), st.lists(unit, min_size=1, max_size=3))
def test_a_list_of_discounts_equals_one_at_a_time(steps, discounts):
    together = steps.select(everything(discounts)).unnest("vtrace", separator=".")
    assert set(together.dtypes) == {pl.Array(pl.Float64, len(discounts))}
    for index, gamma in enumerate(discounts):
        alone = steps.select(everything(gamma)).unnest("vtrace", separator=".")
        assert_frame_equal(together.select(pl.all().arr.get(index)), alone, rel_tol=1e-9, abs_tol=1e-9)


@given(tables())
def test_each_discount_has_its_own_head(steps):
    value, final = pl.col("value"), pl.col("final_value")
    steps = steps.with_columns(
        heads=pl.concat_arr(value, value * 2),
        finals=pl.when(final.is_not_null()).then(pl.concat_list(final, final * 2)),
    )
    vtrace = lambda gamma, **columns: tj.vtrace(gamma, **columns).struct.field("advantage")  # noqa: E731
    for estimator in (
        partial(tj.lambda_returns, lam=0.7),
        partial(tj.nstep_returns, 2),
        partial(tj.returns, bootstrap=True),
        vtrace,
    ):
        both = of(steps, estimator([0.5, 0.9], value="heads", final_value="finals"))
        close(both[:, 0], of(steps, estimator(0.5)))
        close(both[:, 1], of(steps, estimator(0.9, value=value * 2, final_value=final * 2)))


@pytest.mark.parametrize("keys", [["run", "episode"], ["run"]])
def test_groups_give_the_same_numbers_even_when_shuffled(keys):
    steps = pl.concat([random_run([4, 1, 6], run=run, seed=seed, batch=4) for seed, run in enumerate("ab")])
    expected = steps.select(*KEY, *everything())
    shuffled = steps.sample(fraction=1, shuffle=True, seed=0)
    assert_frame_equal(shuffled.select(*KEY, *(e.over(keys) for e in everything())).sort(KEY), expected)
    grouped = shuffled.group_by(keys).agg(*(name for name in KEY if name not in keys), *everything())
    assert_frame_equal(grouped.explode(pl.exclude(keys)).sort(KEY), expected)


def test_eager_lazy_streaming_shuffled_and_joined_agree_on_large_files(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 60, 10_000)
    steps = pl.concat([random_run(lengths, run=f"a long run's name {seed}", seed=seed, batch=5000) for seed in (0, 1)])
    steps = steps.drop("state", "final_state")
    for index, part in enumerate(steps.iter_slices(70_001)):
        part.write_parquet(tmp_path / f"{index:02}.parquet")
    scan, columns = pl.scan_parquet(tmp_path), [*KEY, *everything()]
    expected = steps.rechunk().select(columns)
    sample = steps.filter(pl.col("episode") % 1000 == 7)
    close(
        expected.filter(pl.col("episode") % 1000 == 7)["advantage"],
        each_row(sample, partial(reference.gae, gamma=0.9, lam=0.8)),
    )
    for engine in ("in-memory", "streaming"):
        assert_frame_equal(scan.select(columns).collect(engine=engine), expected)
    labels = scan.select(KEY).sort(pl.struct(KEY).hash())
    joined = labels.join(scan, on=KEY, maintain_order="left").select(columns).collect()
    assert not joined.select(KEY).equals(expected.select(KEY))
    assert_frame_equal(joined.sort(KEY), expected)
    late = scan.select(columns).filter(pl.col("step") == 3).head(5).collect()
    assert_frame_equal(late, expected.filter(pl.col("step") == 3).head(5))


@pytest.mark.parametrize("spacing", [1, 2, -(2**20), 2**50])
@pytest.mark.parametrize("runs", ["a", "ab"])
def test_shuffled_rows_find_their_places_however_the_episodes_are_numbered(spacing, runs):
    lengths = np.random.default_rng(0).integers(1, 6, 5000)
    steps = pl.concat(random_run(lengths, run=run * 20, seed=seed) for seed, run in enumerate(runs))
    steps = steps.select("run", "step", "reward", tj.returns(0.9), episode=(pl.col("episode") - 2500) * spacing)
    shuffled = steps.sample(fraction=1, shuffle=True, seed=0)
    assert of(shuffled, tj.returns(0.9)).tolist() == shuffled["returns"].to_list()
    missing = shuffled.filter(pl.col("step") == 4).row(0, named=True)
    is_missing = pl.all_horizontal(
        pl.col("run") == missing["run"], pl.col("episode") == missing["episode"], pl.col("step") == 2
    )
    with pytest.raises(tj.TrajframeError, match=f"episode {missing['episode']} has a hole: step 2"):
        of(shuffled.filter(~is_missing), tj.returns(0.9))


def test_runs_are_told_apart_where_their_keys_continue_each_other():
    first, second = episode([1] * 3, run="a" * 20), episode([10] * 3, run="b" * 20)
    steps = pl.concat([first[0], second[1], first[2], second[0], first[1], second[2]]).rechunk()
    assert of(steps, tj.returns(1)).tolist() == [3, 20, 1, 30, 2, 10]
    halves = pl.concat([episode([1, 1], ending="unfinished"), episode([5, 5], run="b", first_step=2)])
    assert of(halves, tj.returns(1)).tolist() == [2, 1, 10, 5]
    assert of(halves.cast({"run": pl.Categorical}), tj.returns(1)).tolist() == [2, 1, 10, 5]


def test_a_time_limit_bootstraps_from_the_final_value():
    assert of(episode([1, 1], ending="truncated", final_value=20), tj.lambda_returns(0.9, 1)) == approx([18.1, 19])
    assert of(episode([1], [5], ending="truncated", final_value=20), tj.lambda_returns(0.9, 0.5)) == approx([19])


@pytest.mark.parametrize("ending", ["terminated", "both"])
@pytest.mark.parametrize("final_value", [20, np.nan, np.inf])
def test_termination_ignores_the_final_value(ending, final_value):
    steps = episode([1, 1], ending=ending, final_value=final_value, logprob=-1.0)
    assert_frame_equal(steps.select(everything()), episode([1, 1], logprob=-1.0).select(everything()))


@pytest.mark.parametrize("change", [100.0, np.nan, np.inf])
@pytest.mark.parametrize("gamma", [0.9, [0.5, 0.9]])
def test_a_later_episode_never_reaches_an_earlier_one(change, gamma):
    first = episode([1, 2], [3, 4], ending="truncated", final_value=5, logprob=-1.0)
    both = pl.concat([first, episode([change, change], [change, 1], number=1, logprob=-1.0)])
    assert_frame_equal(both.select(everything(gamma))[:2], first.select(everything(gamma)))


def test_a_nan_reaches_only_the_rows_that_depend_on_it():
    steps = episode([1, 1, 1, np.nan, 1])
    assert np.isnan(of(steps, tj.td_error(0.9))).tolist() == [False, False, False, True, False]
    assert np.isnan(of(steps, tj.nstep_returns(2, 0.9))).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("dtype", [pl.Int64, pl.UInt8, pl.Float32, pl.Boolean, pl.Decimal(10, 2)])
def test_rewards_of_any_numeric_type(dtype):
    result = pl.DataFrame({"reward": pl.Series([1, 1, 1]).cast(dtype), "done": [0, 0, 1]}).select(tj.returns(0.5))
    assert result.schema == {"returns": pl.Float64}
    assert result["returns"].to_list() == [1.75, 1.5, 1]


def test_rewards_in_a_column_of_one_entry_are_not_broadcast():
    steps = episode([1, 2], [3, 4])
    assert_frame_equal(steps.select(tj.gae(0.9, 1, reward=pl.concat_arr("reward"))), steps.select(tj.gae(0.9, 1)))
    with pytest.raises(tj.TrajframeError, match="2 entries"):
        steps.select(tj.gae(0.9, 1, reward=pl.concat_arr("reward", "reward")))


@pytest.mark.parametrize("wrong", [1.5, -2, np.nan, None, [], [0.5, 2]])
def test_discounts_outside_the_unit_interval_are_refused(wrong):
    for make in (partial(tj.gae, lam=1), partial(tj.gae, 1), tj.returns, partial(tj.geometric_cumsum, "x"), tj.vtrace):
        with pytest.raises(tj.TrajframeError):
            make(wrong)


@pytest.mark.parametrize("wrong", [1.5, np.nan, None])
def test_a_column_of_discounts_is_checked(wrong):
    with pytest.raises(tj.TrajframeError, match=r"gamma|discount"):
        episode([1, 1], discount=[0.5, wrong]).select(tj.returns("discount"))


@pytest.mark.parametrize(
    "columns",
    [
        {"done": [1, 1, 0, 1]},
        {"done": [1.0, 1.0, 0.0, 0.0]},
        {"terminated": [True, False, False, False], "truncated": [False, True, False, False]},
        {"step": [0, 0, 0, 1]},
        {"step": [7.0, 7.0, 1.0, 2.0]},
        {"step": [0, 1, 2, 3], "done": [1, 1, 0, 1]},
        {"episode": [5, 2, 9, 9]},
        {"episode": ["x", "y", "z", "z"]},
        {"run": ["a", "b", "c", "c"]},
        {"episode": [0, 1, 2, 2], "step": [0, 0, 0, 1], "done": [None] * 4},
    ],
)
def test_episodes_come_from_whichever_columns_there_are(columns):
    assert of(pl.DataFrame({"reward": [1, 2, 4, 8], **columns}), tj.returns(1)).tolist() == [1, 2, 12, 8]


@pytest.mark.parametrize("key", ["episode", "run"])
def test_interleaved_rows_without_steps_go_by_row_order(key):
    assert of(pl.DataFrame({key: [0, 1, 0, 1], "reward": [1, 2, 4, 8]}), tj.returns(1)).tolist() == [5, 10, 4, 8]


def test_rows_with_nothing_to_tell_episodes_by_are_one_episode_with_a_note():
    with pytest.warns(tj.TrajframeNote, match="one episode"):
        assert of(pl.DataFrame({"reward": [1, 2], "dones": [1, 1]}), tj.returns(1)).tolist() == [3, 2]


def test_done_means_terminated_unless_truncated_says_otherwise():
    bare = pl.DataFrame({"reward": [1.0], "value": [5.0], "done": [True], "final_value": [20.0]})
    for steps in (bare, bare.with_columns(terminated=None, truncated=pl.lit(None, pl.Boolean))):
        assert of(steps, tj.lambda_returns(0.9, 1)) == approx([1])
    for flag in ({"truncated": True}, {"terminated": False}):
        assert of(bare.with_columns(**flag), tj.lambda_returns(0.9, 1)) == approx([19])


def test_steps_after_done_start_afresh_with_a_warning():
    with pytest.warns(tj.TrajframeWarning, match="done although"):
        assert of(episode([1, 2, 4], done=[False, True, True]), tj.returns(1)).tolist() == [3, 2, 4]


def test_a_missing_final_value_is_stood_in_for_and_counted():
    steps = pl.concat(
        [episode([1], [5], ending=end, number=n) for n, end in enumerate(["truncated", "unfinished", "both"])]
    )
    with pytest.warns(tj.TrajframeWarning, match="2 episodes"):
        assert of(steps, tj.lambda_returns(0.9, 1)) == approx([5.5, 5.5, 1])
    with warnings.catch_warnings(action="error"):
        steps[[0, 2]].select(tj.returns(0.9))


def test_another_value_never_pairs_with_the_stored_final_value():
    steps = episode([1], [5], ending="truncated", final_value=20, other=[2.0], other_final=[10.0])
    with pytest.warns(tj.TrajframeWarning, match="pass final_value="):
        assert of(steps, tj.lambda_returns(0.9, 1, value="other")) == approx([2.8])
    assert of(steps, tj.lambda_returns(0.9, 1, value="other", final_value="other_final")) == approx([10])
    assert of(steps, tj.lambda_returns(0.9, 1, value=pl.col("value"))) == approx([19])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 1, 3], "run 'a', episode 7 has a hole: step 2"),
        ([3, 0, 1, 2, 1], "run 'a', episode 7 has step 1 more than once"),
    ],
)
def test_a_hole_or_a_repeated_key_is_named(rows, message):
    with pytest.raises(tj.TrajframeError, match=message):
        episode([1] * 4, number=7)[rows].lazy().select(tj.returns(0.9)).collect()


def test_a_table_joined_to_itself_is_refused():
    with pytest.raises(tj.TrajframeError, match="more than once"):
        pl.concat([episode([1, 2])] * 2).select(tj.gae(0.9, 0.9))


@pytest.mark.parametrize("column", ["reward", "value", "episode", "step"])
def test_a_null_names_its_column(column):
    steps = episode([1, 1]).with_columns(pl.when(pl.col("done")).then(column))
    with pytest.raises(tj.TrajframeError, match=f"{column} is null on 1 of 2 rows"):
        steps.select(tj.gae(0.9, 0.9))


def test_other_mistakes_get_a_remedy():
    steps = episode([1, 1], ending="truncated", final_value=2, heads=pl.Series(np.ones((2, 2))))
    for table, expression, message in [
        (steps.drop("value"), tj.gae(1, 1), "no column 'value'.*with_values"),
        (steps, tj.gae(1, 1, final_value="typo"), "no column 'typo'"),
        (steps, tj.vtrace(1, logprob="value"), "with_logprobs"),
        (steps, tj.returns(1, reward="run"), "not numbers"),
        (steps, tj.gae(1, 1, value="heads"), "a list"),
        (steps, tj.gae([1, 1], 1, value="heads", final_value="final_value"), "same critic"),
        (pl.DataFrame({"reward": [1, 1], "done": [None, True]}), tj.returns(1), "done is null"),
        (pl.DataFrame({"rewards": [1, 1], "done": [0, 1]}), tj.returns(1), "no column 'reward'"),
        (pl.DataFrame({"reward": [1, 1], "step": [0, 2]}), tj.returns(1), "hole"),
    ]:
        with pytest.raises(tj.TrajframeError, match=message):
            table.select(expression)


@pytest.mark.parametrize("gamma", [0.9, [0.5, 0.9]])
def test_an_empty_table_gives_empty_columns(gamma):
    steps = random_run([3])
    assert_frame_equal(steps[:0].select(everything(gamma)), steps.select(everything(gamma))[:0])


def test_one_huge_episode_among_tiny_ones():
    steps = pl.DataFrame({"reward": 1.0, "value": 0.0, "done": (np.arange(1_100_000) - 50_000) % 1_100_000 >= 999_999})
    for expression in (tj.returns(1), tj.nstep_returns(10**6, 1)):
        found = of(steps, expression)
        assert (found[0], found[50_000], found[550_000], found[-1]) == (1, 10**6, 500_000, 1)
    assert of(steps, tj.nstep_returns(300_000, 1))[50_001] == 300_000


def test_the_grid_of_discounts():
    assert tj.discount_grid(4, 0.99, 1) == approx([0.6838, 0.9, 0.9684, 0.99], abs=5e-5)
    b = (1 - 0.99 ** (1 / 0.05)) ** (1 / 5)
    assert tj.discount_grid(5, 0.99, 0.05) == approx([(1 - b**i) ** 0.05 for i in range(1, 6)])
    for k in (1e-4, 1e-6):
        assert tj.discount_grid(3, 0.99, k) == approx([0.99 * (i / 3) ** k for i in (1, 2, 3)], rel=1e-12)
    with pytest.raises(tj.TrajframeError):
        tj.discount_grid(4, 1, 1)
