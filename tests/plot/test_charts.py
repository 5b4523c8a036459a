import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from pytest import approx

import trajframe as tj
from tests.analysis.tables import CARTPOLE, counting, earning, store
from tests.plot.charts import marks, texts


def test_the_band_spans_a_groups_runs_and_a_longer_run_goes_on_alone():
    lengths = {1: 10, 2: 10, 6: 20}
    steps = pl.concat(earning([score] * n, run=f"s{score}", group="g") for score, n in lengths.items())
    chart = tj.plot.learning_curve(steps)
    [[band]], [[mean, tails]] = marks(chart, "area"), marks(chart, "line")
    assert band.select("low", "mean_return", "high").unique().rows() == [(1, 3, 6)]
    assert mean["global_step"][[0, -1]].to_list() == [1, 10]
    assert tails.filter(pl.col("global_step") > 10).select("run", "mean_return").unique().rows() == [("s6", 6)]
    assert {"g", "environment steps", "episode return"} <= set(texts(chart))


def test_a_confidence_band_is_that_of_the_mean():
    scores = np.random.default_rng(0).normal(size=20)
    steps = pl.concat(earning([score] * 2, run=str(seed), group="g") for seed, score in enumerate(scores))
    [[band]] = marks(tj.plot.learning_curve(steps, band="percentile"), "area")
    assert band["high"][0] - band["low"][0] == approx(2 * 1.96 * scores.std() / 20**0.5, rel=0.1)
    [[band]] = marks(tj.plot.learning_curve(steps, band="ci"), "area")
    assert band["low", "high"].row(0) == approx(tj.compare(steps)["mean_low", "mean_high"].row(0))


def test_a_chart_says_that_a_band_is_withheld():
    with pytest.warns(tj.TrajframeNote, match="withheld"):
        chart = tj.plot.learning_curve(pl.concat(earning([2, 3], run=run, group="g") for run in "abc"), band="ci")
    assert marks(chart, "area")[0][0]["low"].count() == 0
    assert "A band is withheld" in " ".join(texts(chart))


def test_without_a_clock_episodes_follow_one_another_and_incomplete_ones_only_take_time():
    steps = counting([2, 3, 4], endings=["terminated", "unfinished", "truncated"]).drop("global_step")
    [[line]] = marks(tj.plot.learning_curve(steps), "line")
    assert line.select("global_step", "mean_return").rows() == [(2, 2), (9, 4)]


def test_each_environment_has_a_panel_drawn_from_metrics_where_there_are_any(tmp_path):
    logged = [(100, 1, 10.0), (200, 0, None), (250, 3, 30.0), (1000, 1, 50.0)]
    metrics = [{"global_step": step, "episodes": n, "mean_return": mean} for step, n, mean in logged]
    store(counting([1]).clear(), tmp_path, "a", env="A-v0", metrics=metrics)
    store(earning([7]), tmp_path, "b", env="B-v0")
    chart = tj.plot.learning_curve(tmp_path, points=2)
    assert marks(chart, "line")[0][0].select("global_step", "mean_return").rows() == [(212.5, 25), (1000, 50)]
    assert marks(chart, "circle")[1][0]["mean_return"].to_list() == [7]


def test_diagnostics_keep_a_spike_in_a_long_run_and_show_the_limit(tmp_path):
    metrics = [{"global_step": i, "kl": 0.5 if i == 333 else 0.01, "entropy": 1} for i in range(1000)]
    store(earning([0]), tmp_path, "a", metrics=metrics, settings={"max_kl": 0.02})
    chart = tj.plot.diagnostics(tmp_path)
    [kl], [entropy] = marks(chart, "line")
    assert (kl.height, kl["kl"].max(), entropy["entropy"].min()) == (150, 0.5, 1)
    assert marks(chart, "rule")[0][0]["kl"].to_list() == [0.02]


def test_each_runs_histogram_counts_its_complete_episodes():
    steps = pl.concat([counting([1, 1, 3, 9], endings=["terminated"] * 3 + ["unfinished"]), counting([2], run="b")])
    chart = tj.plot.return_distribution(steps)
    [[bars]] = marks(chart, "rect")
    assert bars.select("run", "low", "high", "episodes").rows() == [
        ("a", 0.5, 1.5, 2),
        ("a", 2.5, 3.5, 1),
        ("b", 1.5, 2.5, 1),
    ]
    assert not any("data" in layer for layer in chart.to_dict()["concat"][0]["spec"]["layer"]), (
        "each row has only its run"
    )
    assert any("4 complete episodes; 1 incomplete" in line for line in texts(chart))


@pytest.mark.parametrize("values", [(0, 1), (-1, 0, 1), (0, 100), (0.0, 0.1, 0.5)])
def test_returns_that_take_few_values_have_a_bar_for_each(values):
    counts = [3, 1, 2][: len(values)]
    [[bars]] = marks(tj.plot.return_distribution(earning(np.repeat(values, counts))), "rect")
    assert ((bars["left"] + bars["right"]) / 2).to_list() == approx(values)
    assert bars["episodes"].to_list() == counts
    assert (bars["left"][1:] > bars["right"][:-1]).all()


def test_a_perfect_critic_lies_on_the_diagonal_at_the_runs_own_gamma(tmp_path):
    steps = counting([5, 9, 4], endings=["terminated", "truncated", "unfinished"])
    remaining = (pl.len() - pl.col("step")).over("episode")
    # The truncated episode would have gone on for ever; the unfinished one must not count.
    value = pl.when(episode=0).then(2 * (1 - 0.5**remaining)).when(episode=1).then(2).otherwise(99)
    store(steps.with_columns(value=value, final_value=pl.when("truncated").then(2)), tmp_path, "a", gamma=0.5)
    chart = tj.plot.value_vs_return(tmp_path)
    means = marks(chart, "line")[0][1]
    assert means["realised"].to_list() == approx(means["value"].to_list())
    assert {"EV 1.00", "return at γ = 0.5"} <= set(texts(chart))


def test_visitation_is_the_two_dimensional_histogram():
    states = np.random.default_rng(0).normal(size=(500, 3))
    [[cells]] = marks(tj.plot.visitation(counting([500]).with_columns(state=states), 2, "state_0", bins=5), "rect")
    counts, edges, _ = np.histogram2d(states[:, 2], states[:, 0], bins=5)
    assert cells["steps"].to_list() == counts[counts > 0].tolist()
    assert cells["x"].unique().sort().to_list() == approx(edges[:-1])


def test_a_discrete_state_has_a_bar_for_each_value():
    [[bars]] = marks(tj.plot.visitation(counting([4]).with_columns(state=pl.Series([3, 3, 3, 5]))), "rect")
    assert bars.select("x", "x2", "share").rows() == [(2.5, 3.5, 0.75), (4.5, 5.5, 0.25)]


def test_an_episode_shows_its_own_rows_in_step_order():
    steps = counting([2, 3, 4], endings=["terminated"] * 2 + ["unfinished"]).with_columns(value=0.0).reverse()
    *entries, [values] = marks(tj.plot.episode(steps, gamma=1), "line")
    assert [line["y"].to_list() for [line] in entries] == [[2, 3, 4], [-2, -3, -4], [2, 3, 4], [1, 1, 1]]
    assert values["y"].to_list() == [0, 0, 0, 3, 2, 1]
    assert marks(tj.plot.episode(steps, "a", 2), "line")[2][0]["y"].to_list() == [5, 6, 7, 8]
    assert len(marks(tj.plot.episode(steps.drop("reward")), "line")) == 4
    with pytest.raises(tj.TrajframeError, match="no episode 7 in a"):
        tj.plot.episode(steps, episode=7)


def test_an_episode_has_its_named_entries_and_further_columns():
    steps = tj.unnest_state(counting([3]), ["up", "down"]).with_columns(fuel=pl.col("step") * 2, word=pl.lit("a"))
    chart = tj.plot.episode(steps)
    assert [line["y"].to_list() for [line] in marks(chart, "line")[:3]] == [[0, 1, 2], [0, -1, -2], [0, 2, 4]]
    assert {"up", "down", "fuel"} <= set(texts(chart))


def test_the_charts_use_a_runs_names_as_text(tmp_path):
    actions = ["a'] + \\", 'b" </script>', "constructor"]
    tj.write(counting([3]), tmp_path, name="a", state_names=["up", "down"], action_names=actions)
    assert {"up", "down", *actions} <= {label.strip() for label in texts(tj.plot.episode(tmp_path))}
    assert {"up", *actions} <= {label.strip() for label in texts(tj.plot.visitation(tmp_path, "action", "up"))}


def test_visitation_splits_by_a_column_that_has_one_value_in_each_episode():
    steps = counting([2, 1, 3]).with_columns(state="action", outcome=pl.when("done").then(10 - pl.col("episode") % 2))
    chart = tj.plot.visitation(steps, by=["run", "outcome"])
    assert [(bars["x"] + 0.5).to_list() for [bars] in marks(chart, "rect")] == [[2], [0, 1, 3, 4, 5]]
    assert [panel["title"]["subtitle"] for panel in chart.to_dict()["concat"]] == [
        ["a", "outcome = 9"],
        ["a", "outcome = 10"],
    ]
    with pytest.raises(tj.TrajframeError, match="'action' changes within episode 0 of a"):
        tj.plot.visitation(steps, by="action")


def test_each_of_many_long_names_is_whole_in_a_legend_with_a_colour_of_its_own():
    names = [f"ppo_halfcheetah_lr0.0003_clip0.2_entropy0.01_variant{n}" for n in range(23)]
    steps = pl.concat(earning([n, n + 1], run=name) for n, name in enumerate(names))
    chart = tj.plot.learning_curve(steps)
    scales = [panel["layer"][0]["encoding"]["color"]["scale"] for panel in chart.to_dict()["concat"]]
    assert [name for scale in scales for name in scale["domain"]] == names
    assert all(len(set(scale["range"])) == len(scale["domain"]) <= 10 for scale in scales)
    assert "".join(names[:7]) in "".join(texts(chart)) and names[-1] in "".join(texts(chart))
    [apart] = tj.plot.learning_curve(steps, run=names[::10]).to_dict()["concat"]
    assert len(set(apart["layer"][0]["encoding"]["color"]["scale"]["range"])) == 3


def test_a_chart_of_many_rows_is_small():
    steps = counting([200_000] + [10] * 40_000).with_columns(value=pl.col("step") % 7)
    charts = [
        tj.plot.learning_curve(steps),
        tj.plot.return_distribution(steps),
        tj.plot.value_vs_return(steps, gamma=0.9),
        tj.plot.visitation(steps),
        tj.plot.episode(steps, episode=0, gamma=0.9),
    ]
    assert max(sum(map(len, chart.to_dict()["datasets"].values())) for chart in charts) <= 6000


def test_images_and_text_are_drawn_as_far_as_they_can_be():
    images = np.random.default_rng(0).integers(256, size=(6, 30, 30, 3), dtype=np.uint8)
    steps = counting([6]).with_columns(state=images, action=pl.lit("go north"))
    assert marks(tj.plot.episode(steps), "rect")[0][0]["entry"].n_unique() == 32
    assert marks(tj.plot.visitation(steps), "rect")[0][0]["steps"].sum() == 6
    with pytest.raises(tj.TrajframeError, match="no run has stored numeric states"):
        tj.plot.visitation(steps.with_columns(state="action"))


def test_the_curve_of_a_collected_run_does_not_rise_with_the_long_episodes_that_end_last():
    steps = tj.collect("CartPole-v1", "random", n_steps=40_000, lanes=512)
    returns = tj.episodes(steps)["episode_return"]
    [[line]] = marks(tj.plot.learning_curve(steps, points=8), "line")
    episodes_in_a_point = len(returns) / 16
    assert line["mean_return"].to_list() == approx(
        [returns.mean()] * 8, abs=3 * returns.std() / episodes_in_a_point**0.5
    )


def test_a_training_run_and_its_table_have_one_curve():
    run = CARTPOLE / "lam95-s0"
    [[of_folder]], [[of_table]] = (marks(tj.plot.learning_curve(x, by="run"), "line") for x in (run, tj.read(run)))
    assert of_folder.equals(of_table)


def test_broken_episodes_have_no_realised_return():
    steps = counting([4, 4, 4, 4]).with_columns(value=pl.col("episode") * 10.0)
    repeat_and_hole = pl.when(action=6).then(1).otherwise("step")
    steps = steps.with_columns(step=repeat_and_hole, done=pl.col("done") | (pl.col("action") == 9))
    assert marks(tj.plot.value_vs_return(steps, gamma=1), "line")[0][1]["value"].to_list() == [0, 30]


@pytest.mark.parametrize(
    ("verb", "keyword"),
    [
        (tj.plot.learning_curve, "points"),
        (tj.plot.return_distribution, "bins"),
        (tj.plot.visitation, "bins"),
        (tj.compare, "resamples"),
        (tj.compare, "last"),
        (tj.compare, "at_step"),
        (tj.check, "time_limit"),
    ],
)
def test_an_absurd_size_is_refused(verb, keyword):
    with pytest.raises(tj.TrajframeError, match=keyword):
        verb(counting([3]), **{keyword: 10**30})


@pytest.mark.parametrize(
    "verb",
    [
        *(tj.compare, tj.plot.learning_curve, tj.plot.return_distribution, tj.plot.value_vs_return, tj.plot.episode),
        lambda source: tj.plot.visitation(source, "reward"),
    ],
)
def test_a_flipped_bit_in_a_page_is_an_error_that_names_the_file(tmp_path, verb):
    steps = counting([1] * 200, rewards=np.random.default_rng(0).normal(size=200)).with_columns(value=0.0)
    part = store(steps, tmp_path, "a", gamma=0.9) / "part-000000.parquet"
    group = pq.read_metadata(part).row_group(0)
    chunk = next(chunk for chunk in map(group.column, range(group.num_columns)) if chunk.path_in_schema == "reward")
    content = bytearray(part.read_bytes())
    content[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size // 2] ^= 1
    part.write_bytes(content)
    with pytest.raises(tj.TrajframeError, match=r"part-000000.*checksum"):
        verb(tmp_path)


def in_lanes(lengths, earned):
    """Lanes that step together and stop together, each given by its episodes' lengths and what their steps earn."""
    ticks = min(map(sum, lengths))
    steps = counting([n for lane in lengths for n in lane], rewards=np.concatenate(earned))
    steps = steps.with_columns(lane=np.repeat(range(len(lengths)), list(map(sum, lengths))))
    tick = pl.int_range(pl.len()).over("lane")
    return steps.with_columns(global_step=tick * len(lengths) + pl.col("lane")).filter(tick < ticks)


@pytest.mark.parametrize("waves", [1, 2, 4, 7, 21, 31])
def test_lanes_that_end_together_make_one_point(waves):
    earned = np.random.default_rng(0).normal(size=(16, waves))
    curve = tj.learning_curves(in_lanes([[50] * waves] * 16, earned))
    assert curve["mean_return"].to_list() == approx(50 * earned.mean(axis=0))


def test_a_curve_does_not_begin_with_the_short_episodes_that_end_first(tmp_path):
    lengths = [[100, 500, 500], [200, 500, 500], [500, 50, 500], *[[500, 500]] * 5]
    steps = in_lanes(lengths, [[-1] * len(lane) for lane in lengths])
    assert tj.learning_curves(steps)["mean_return"].to_list() == [-(100 + 200 + 6 * 500) / 8, -(50 + 7 * 500) / 8]
    logged = [(800, 1, -100), (1600, 1, -200), (4000, 6, -500), (8000, 8, -400)]
    metrics = [{"global_step": step, "episodes": n, "mean_return": mean} for step, n, mean in logged]
    store(steps.clear(), tmp_path, "a", metrics=metrics, settings={"lanes": 8})
    assert tj.learning_curves(tmp_path).select("global_step", "mean_return").rows() == [(4000, -412.5), (8000, -400)]


def test_the_table_of_curves_holds_what_the_chart_draws():
    table, [[band]] = tj.learning_curves(CARTPOLE, points=9), marks(tj.plot.learning_curve(CARTPOLE, points=9), "area")
    numbers = ["global_step", "mean_return", "low", "high", "runs"]
    assert table.columns == ["env", "group", *numbers]
    assert table.drop("env").rows() == band.select("series", *numbers).rows()


def test_a_run_keeps_its_colour_in_a_chart_that_lacks_others(tmp_path):
    store(earning([1, 2]), tmp_path, "a")
    store(earning([1, 2]), tmp_path, "b", metrics=[{"global_step": 1, "kl": 0.1}])

    def colour_of_b(chart):
        scale = chart.to_dict()["concat"][0]["layer"][0]["encoding"]["color"]["scale"]
        return scale["range"][scale["domain"].index("b")]

    charts = (
        tj.plot.learning_curve(tmp_path),
        tj.plot.diagnostics(tmp_path),
        tj.plot.return_distribution(tmp_path, run="b"),
    )
    assert [colour_of_b(chart) for chart in charts] == ["#f58518"] * 3


@pytest.mark.parametrize("spacing", [1, 1 / 3])
def test_states_on_a_lattice_fill_tiles_that_are_centred_on_them(spacing):
    states = (np.array([[0, 0], [1, 3], [3, 2], [3, 2]]) * spacing).astype(np.float32)
    [[cells]] = marks(tj.plot.visitation(counting([4]).with_columns(state=states)), "rect")
    tiles = [[-0.5, 0.5, -0.5, 0.5], [0.5, 1.5, 2.5, 3.5], [2.5, 3.5, 1.5, 2.5]]
    assert cells.select("x", "x2", "y", "y2").to_numpy() == approx(np.array(tiles) * spacing)


def test_the_two_explained_variances_are_side_by_side():
    run = CARTPOLE / "lam0-s0"
    logged = tj.metrics(run)["explained_variance"].median()
    assert {"EV 0.23", f"logged {logged:.2f}, of its targets at λ = 0"} <= set(texts(tj.plot.value_vs_return(run)))


def test_diagnostics_draw_whatever_another_loop_logged(tmp_path):
    metrics = [{"global_step": 5, "train/loss.q[0]": 2, "phase": "warm"}, {"global_step": 9, "alpha": 0.1}]
    store(earning([0]), tmp_path, "a", metrics=metrics)
    chart = tj.plot.diagnostics(tmp_path)
    assert [points.select("global_step", "y").rows() for [points] in marks(chart, "circle")] == [[(5, 2)], [(9, 0.1)]]
    assert {"train/loss.q[0]", "alpha"} <= set(texts(chart))
    assert len(marks(tj.plot.diagnostics(tmp_path, metrics="alpha"), "circle")) == 1
    with pytest.raises(tj.TrajframeError, match="no run logged a number called 'phase'"):
        tj.plot.diagnostics(tmp_path, metrics=["phase"])
