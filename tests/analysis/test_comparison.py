import json

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.stats import bootstrap, mannwhitneyu, trim_mean

import trajframe as tj
from tests.analysis.tables import CARTPOLE, counting, earning, store

RNG = np.random.default_rng(0)
OLD, NEW = RNG.normal(10, 2, 9).round(), RNG.normal(12, 2, 7).round()


def runs(scores, group, env="A", episodes=1):
    return pl.concat(
        earning([score] * episodes, run=f"{env}-{group}-{seed}", group=group, env=env)
        for seed, score in enumerate(scores)
    )


def improvement(x, y):
    return mannwhitneyu(x, y).statistic / (len(x) * len(y))


def test_estimates_and_percentile_intervals_agree_with_scipy():
    table = tj.compare(pl.concat([runs(OLD, "old"), runs(NEW, "new")]), baseline="old", interval="percentile")
    new, old = table.iter_rows(named=True)
    assert (new["group"], new["runs"], new["baseline"], old["p_improvement"]) == ("new", 7, "old", None)
    assert (new["iqm"], old["iqm"]) == approx((trim_mean(NEW, 0.25), trim_mean(OLD, 0.25)))
    assert new["p_improvement"] == approx(improvement(NEW, OLD))

    def interval(samples, statistic):
        return bootstrap(samples, statistic, method="percentile", rng=1).confidence_interval

    def wins(x, y, axis):
        return ((x[..., None] > y[..., None, :]) + (x[..., None] == y[..., None, :]) / 2).mean((-1, -2))

    assert (new["iqm_low"], new["iqm_high"]) == approx(
        interval([NEW], lambda x, axis: trim_mean(x, 0.25, axis)), abs=0.21
    )
    assert (new["p_low"], new["p_high"]) == approx(interval([NEW, OLD], wins), abs=0.02)


def test_more_episodes_of_the_same_runs_do_not_narrow_the_interval():
    assert_frame_equal(tj.compare(runs(OLD, "old")), tj.compare(runs(OLD, "old", episodes=50)))


def test_the_bootstrap_keeps_each_environments_share():
    steps = pl.concat([runs([0, 0, 0], "g", "A"), runs([1000, 1000, 1000], "g", "B")])
    with pytest.warns(tj.TrajframeWarning, match="raw returns of several environments"):
        assert tj.compare(steps, interval="percentile").select("envs", "iqm_low", "iqm_high").row(0) == (2, 500, 500)
    assert tj.compare(steps, normalize={"A": (-1, 1), "B": (0, 1000)}, interval="percentile")["iqm"].item() == 0.75


def test_improvement_is_judged_within_each_environment():
    steps = pl.concat(
        [runs(OLD, "a", "A"), runs(NEW, "b", "A"), runs([-90, -80], "a", "B"), runs([-99, -85], "b", "B")]
    )
    chances = [improvement(NEW, OLD), 0.25]
    assert tj.compare(steps, normalize="range")["p_improvement"][1] == approx(np.mean(chances))
    apart = tj.compare(steps, by=["env", "group"])
    assert apart["p_improvement"].to_list() == [None, approx(chances[0]), None, 0.25]
    with pytest.warns(tj.TrajframeWarning, match="not all run the same environments"):
        tj.compare(steps.filter(pl.col("run").str.starts_with("B-b").not_()))


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
@pytest.mark.filterwarnings("ignore:.*spans most")
def test_a_score_is_of_the_last_episodes_up_to_a_step():
    steps = pl.concat([earning(range(300), run="long"), earning(range(10), run="short")])
    assert tj.compare(steps)["iqm"].to_list() == [249.5, 4.5]
    assert tj.compare(steps)["iqm_low"].to_list() == [None, None]
    with pytest.warns(tj.TrajframeWarning, match="short stopped before step 200"):
        assert tj.compare(steps, at_step=200, last=2)["iqm"].to_list() == [198.5, 8.5]


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
def test_metrics_stand_in_for_episodes_that_were_not_stored(tmp_path):
    metrics = [{"iteration": i, "global_step": 100 * (i + 1), "episodes": 60, "mean_return": i} for i in range(3)]
    store(earning([-5]), tmp_path, "thinned", metrics=metrics, env="CartPole-v1", settings={"max_kl": 0.01})
    tj.collect("CartPole-v1", "random", n_episodes=150, out=tmp_path, name="collected", tags={"max_kl": 0.0})
    scores = tj.compare(tmp_path, by="max_kl").select("max_kl", "iqm").rows()
    assert scores == [(0, approx(tj.describe(tmp_path)["mean_return"][0])), (0.01, approx(0.6 * 2 + 0.4 * 1))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "colour"}, "'colour' to group by"),
        ({"baseline": "older"}, "no group is called 'older'"),
        ({"normalize": {"B": (0, 1)}}, "needs an entry 'A'"),
        ({"at_step": -1}, "at_step"),
        ({"interval": "t"}, "'auto' or 'percentile'"),
        ({"score": "sucess"}, "no column 'sucess' to score"),
        ({"score": "max(sucess)"}, "no column 'sucess' to score"),
        ({"score": pl.max("sucess")}, "cannot score the episodes of A-old-0"),
        ({"score": pl.col("reward") > 0}, "one number or flag for each episode"),
        ({"score": "state"}, "one number or flag for each episode"),
        ({"score": 3}, "name of a column"),
        ({"pair_by": "reset_seed"}, "no column 'reset_seed' to pair by"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.compare(runs(OLD, "old"), **options)


def test_a_nan_return_is_refused():
    with pytest.raises(tj.TrajframeError, match="A-g-1 are not finite"):
        tj.compare(runs([1, np.nan], "g"))


def scores(source, **options):
    return tj.compare(source, by="run", **options)["mean"].to_list()


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
@pytest.mark.parametrize("goal", [{"n_steps": 20_000}, {"n_episodes": 600}])
def test_every_collected_episode_counts_since_those_that_end_last_are_the_long_ones(tmp_path, goal):
    steps = tj.collect("CartPole-v1", "random", lanes=64, out=tmp_path, **goal)
    everyone = tj.episodes(steps).collect()["episode_return"].mean()
    for source in (tmp_path, steps, steps.collect().sample(fraction=1, shuffle=True, seed=0)):
        assert scores(source) == [approx(everyone)]
        assert tj.describe(source)["last_100_return"].item() == approx(everyone)


def side_by_side(*lanes):
    """Lanes that step together, each given by its episodes' lengths. Every step earns its episode's number."""
    steps = counting([length for lane in lanes for length in lane]).with_columns(
        lane=np.repeat(range(len(lanes)), list(map(sum, lanes))), reward="episode", iteration=0
    )
    in_time = steps.sort(pl.int_range(pl.len()).over("lane"), "lane")
    return in_time.with_columns(global_step=pl.int_range(pl.len()))


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
def test_a_loop_that_stops_its_lanes_together_is_scored_by_the_episodes_that_ended_last():
    assert scores(side_by_side([2, 2, 2], [1, 5]), last=2) == [(2 * 2 + 4 * 5) / 2]
    assert scores(side_by_side([2, 2, 2], [1, 4]), last=2) == [(2 * 2 + 4 * 4) / 2], "the lane was being reset"
    cut_off = side_by_side([2, 2, 2], [1, 9]).head(12)
    assert scores(cut_off, last=1) == scores(cut_off.filter(pl.col("episode") != 4), last=1) == [2 * 2]
    assert scores(side_by_side([2, 2, 2], [1, 9]), last=1) == [(0 + 2 + 4 + 3 + 36) / 5]


@pytest.mark.parametrize("options", [{}, {"at_step": 15_000, "last": 20}, {"by": "lam"}])
@pytest.mark.filterwarnings("ignore:.*spans most")
def test_a_training_run_and_its_table_agree(options):
    labelled = tj.scan(CARTPOLE).join(tj.runs(CARTPOLE).lazy().select("run", "group", "lam"), on="run")
    assert_frame_equal(tj.compare(CARTPOLE, **options), tj.compare(labelled, **options))


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
@pytest.mark.filterwarnings("ignore:.*spans most")
def test_a_table_that_lacks_episodes_points_to_the_metrics():
    thinned = tj.read(CARTPOLE, run="lam0-s0").filter(pl.col("episode") % 3 == 0)
    with pytest.warns(tj.TrajframeNote, match="Pass the run's own folder"):
        tj.compare(thinned)


@pytest.mark.parametrize("key", ["lam", "seed", "algo", "max_kl"])
@pytest.mark.parametrize(
    "verb",
    [tj.compare, tj.plot.learning_curve, tj.plot.diagnostics, tj.plot.return_distribution, tj.plot.visitation],
)
def test_a_key_that_a_table_cannot_tell_is_refused(verb, key):
    with pytest.raises(tj.TrajframeError, match=f"no column '{key}'.*Pass the runs' folder, or add the column"):
        verb(runs(OLD, "old"), by=["group", key])


def test_a_column_labels_runs_in_files_as_in_a_table(tmp_path):
    steps = pl.concat([runs([1, 2], "old"), runs([2, 4], "new")]).rename({"group": "variant"})
    steps.write_parquet(tmp_path / "all.parquet")
    assert_frame_equal(tj.compare(tmp_path, by="variant"), tj.compare(steps, by="variant"))
    with pytest.raises(tj.TrajframeError, match="'episode' changes within A-g-0"):
        tj.compare(runs(OLD, "g", episodes=2), by="episode")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [40, 3000])
def test_episodes_as_the_unit_agree_with_scipy(size):
    old, new = (np.random.default_rng(seed).lognormal(0.2 * seed, 1, size).round(1) for seed in range(2))
    steps = pl.concat([earning(old, run="a"), earning(new, run="b")])
    row = tj.compare(steps, unit="episode", last=size, interval="percentile").row(1, named=True)
    assert (row["runs"], row["episodes"], row["mean"], row["iqm"]) == approx(
        (1, size, new.mean(), trim_mean(new, 0.25))
    )
    assert row["p_improvement"] == approx(improvement(new, old))
    for name, samples, statistic in [
        ("mean", [new], np.mean),
        ("iqm", [new], lambda x, axis: trim_mean(x, 0.25, axis)),
        ("p", [new, old], lambda x, y, axis: mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic / size**2),
    ]:
        low, high = bootstrap(samples, statistic, n_resamples=1000, method="percentile", rng=1).confidence_interval
        assert (row[f"{name}_low"], row[f"{name}_high"]) == approx((low, high), abs=(high - low) / 10)


def test_a_score_that_spans_most_of_the_learning_gets_a_warning():
    with pytest.warns(
        tj.TrajframeWarning, match=r"last=100 spans most of the learning of .* and 3 more: .* ends near 4"
    ):
        tj.compare(CARTPOLE)


@pytest.mark.filterwarnings("error")
def test_a_score_of_settled_returns_gets_no_warning():
    tj.compare(CARTPOLE, last=10, interval="percentile")
    noise = np.random.default_rng(0).normal(size=(40, 150))
    learnt = noise + np.minimum(np.arange(150), 50)
    tj.compare(pl.concat(earning(each, run=str(n), group="g") for n, each in enumerate([*noise[:, :30], *learnt])))


def test_each_kind_of_file_keeps_users_text_as_text(tmp_path):
    names = ["=1+1", "[a]|*b*<i>\n", "λ_1 & 5% \\input{x}"]
    steps = pl.concat(runs([-1, -2 - place], name) for place, name in enumerate(names))
    table = tj.compare(steps, out=tmp_path / "new" / "t.csv")
    read = pl.read_csv(tmp_path / "new" / "t.csv")
    assert read["group"].to_list() == [f"'{names[0]}", f"'{names[1]}", names[2]] and read["baseline"][1] == "'=1+1"
    assert_frame_equal(read.drop("group", "baseline"), table.drop("group", "baseline"))

    tj.compare(steps, out=tmp_path / "t.md", interval="percentile")
    parsed = MarkdownIt().enable("table").parse((tmp_path / "t.md").read_text(encoding="utf-8"))
    cells = [token.children for token in parsed if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[6::6]] == [
        [("text", n.strip())] for n in names
    ]
    assert cells[9][0].content == "-1.50 [-2.00, -1.00]"

    tj.compare(steps, out=tmp_path / "t.tex", std=True)
    lines = (tmp_path / "t.tex").read_text(encoding="utf-8").splitlines()
    assert lines[5].startswith(r"{[}a{]}\textbar{}{*}b{*}\textless{}i\textgreater{}  & 2 & $-$2.00 $\pm$ 1.41 &")
    assert lines[6].startswith(r"$\lambda$\_1 \& 5\% \textbackslash{}input\{x\} & 2 &")
    with pytest.raises(tj.TrajframeError, match=r"ends in \.csv or \.md or \.tex"):
        tj.compare(steps, out=tmp_path / "t.xlsx")


@pytest.mark.filterwarnings("ignore:an interval is withheld")
def test_the_command_prints_and_writes_what_the_function_returns(cli, tmp_path):
    scale = {"CartPole-v1": (0, 500)}
    rows = json.loads(cli("compare", CARTPOLE, "--last", 5, "--normalize", "CartPole-v1=0,500", "--json").stdout)
    assert rows == tj.compare(CARTPOLE, last=5, normalize=scale).to_dicts()
    result = cli("compare", CARTPOLE, "--by", "env", "--by", "lam", "--at-step", "20k", "--out", "t.md")
    assert "95% confidence intervals over runs" in result.stdout and "--last 100 spans" in result.stderr
    assert (tmp_path / "t.md").read_text(encoding="utf-8").startswith("| env | lam | runs |")
    assert "'run' or 'episode'" in cli("compare", CARTPOLE, "--unit", "step", status=2).stderr
