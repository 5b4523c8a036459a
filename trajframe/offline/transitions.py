"""A source's steps as the arrays that off-policy estimates read, with the discount and the horizon that apply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, counted, note, option, require_between, require_whole
from trajframe.estimators.discounts import DEFAULT_GAMMA
from trajframe.estimators.next_states import as_states
from trajframe.formats.errors import listed
from trajframe.formats.names import role_of
from trajframe.formats.sources import Run
from trajframe.in_memory import has_all_boundaries
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.nets.masks import MASK_COLUMN
from trajframe.rollout.scoring import has_masks
from trajframe.store.info import RunInfo
from trajframe.table.boundaries import Table, require_columns, tells_episodes, with_keys
from trajframe.table.endings import what_follows
from trajframe.table.episode_index import find_episodes
from trajframe.table.flags import FLAGS, holds_numbers
from trajframe.table.schema import KEY

MOST_ROWS = 2_000_000
MOST_BYTES = 256 * 2**20
ROLES_READ = ("state", "action", "reward", "logprob", "prob", "final_state", "next_state")


@dataclass(frozen=True)
class Transitions:
    """Steps in order, an episode after another. Episodes are numbered from 0, and `last_rows` has the end of each.

    `states` holds the state of every step, and then the final states that are known. `successor` is the place in
    `states` of what each step led to, or −1 if it terminated or its outcome was not stored. `masks` matches `states`.
    `horizon` is the number of steps over which a return is summed, and may be infinite.
    """

    states: pl.Series
    masks: pl.Series | None
    actions: pl.Series
    reward: Floats
    logprob: Floats | None
    step: Integers
    episode: Integers
    successor: Integers
    terminated: Flags
    last_rows: Integers
    is_complete: Flags
    gamma: float
    horizon: float
    info: RunInfo

    def __len__(self) -> int:
        return len(self.reward)

    @cached_property
    def first_rows(self) -> Integers:
        return np.flatnonzero(self.step == 0)

    @cached_property
    def counted_rows(self) -> Integers:
        """The steps that count towards the return of a complete episode."""
        return np.flatnonzero(self.is_complete[self.episode] & (self.step < self.horizon))

    @cached_property
    def has_outcome(self) -> Flags:
        """The steps from which to learn what follows an action.

        Where episodes are truncated without a final state, those that terminate on the same step are left out too.
        Alone, they would make termination look likelier than it is.
        """
        is_known = self.terminated | (self.successor >= 0)
        blind_steps = self.step[~is_known & self.is_complete[self.episode]]
        return np.asarray(is_known & (self.step != blind_steps.max(initial=-1)))

    @cached_property
    def value_range(self) -> tuple[float, float]:
        """The least and the most that the rewards seen could add up to."""
        steps = self.horizon if self.gamma == 1 else (1 - self.gamma**self.horizon) / (1 - self.gamma)
        lengths = (1, steps) if self.terminated.any() else (steps,)
        sums = [
            float(reward) * n if reward else 0 for reward in (self.reward.min(), self.reward.max()) for n in lengths
        ]
        return min(sums), max(sums)

    @cached_property
    def share_cut_short(self) -> float:
        """The discounted share of the horizon that complete episodes lack, because they were truncated before it."""
        ends = self.last_rows[self.is_complete]
        lengths = self.step[ends] + 1.0
        is_short = ~self.terminated[ends] & (lengths < self.horizon)
        return float(np.sum(self.gamma ** lengths[is_short]) / max(len(ends), 1))


def with_starts_and_ends(steps: Table) -> Table:
    """An estimate needs episodes that begin and end, which a table made elsewhere may not mark as ours do."""
    return _ended_at_last_rows(_counted_from_zero(steps))


def _ended_at_last_rows(steps: Table) -> Table:
    """Without flags, each episode is done at its last row, as `returns` sums it."""
    schema = steps.collect_schema()
    if set(FLAGS) & set(schema) or not tells_episodes(schema):
        return steps
    note(f"the table has no flags, so an episode is taken to terminate at its last row, or at {option('time_limit')}.")
    is_last = pl.col("=step") == pl.max("=step").over("=run", "=episode")
    return with_keys(steps.lazy(), prefix="=").with_columns(done=is_last).select(*schema, "done")


def _counted_from_zero(steps: Table) -> Table:
    """`steps` with 1 taken off a `step` that begins at 1, unless trajframe made the table and so it lacks its heads."""
    if has_all_boundaries(steps) or not steps.collect_schema().get("step", pl.Null()).is_numeric():
        return steps
    if steps.lazy().select(pl.min("step")).collect().item() != 1:
        return steps
    note("no episode has a step 0, so episodes are taken to begin at step 1.")
    return steps.with_columns(pl.col("step") - 1)


def read_transitions(
    runs: Sequence[Run], *, reward: str, gamma: float | None, horizon: float | None, seed: int
) -> Transitions:
    """The steps of `runs`, or a sample of their episodes if they are too many to hold."""
    if len(envs := {run.info.env for run in runs} - {None}) > 1:
        names = listed(sorted(map(str, envs)))
        raise TrajframeError(f"the steps come from several environments ({names}). Choose one with {option('env')}.")
    gamma = _stored_gamma(runs) if gamma is None else require_between("gamma", gamma, 0, 1)
    table = _table(runs, reward, seed)
    index = find_episodes(table.to_dict(), len(table))
    if len(index.early_ends):
        raise TrajframeError("an episode goes on after a row that is done, so its return is unclear. See tj.check.")
    last_rows, step = index.last_rows, table["step"].to_numpy().astype(np.int64)
    lengths = np.diff(last_rows, prepend=-1)
    endings = what_follows(index.terminated, table.get_column("final_state", default=None), last_rows)
    endings.warn_if_unflagged()
    terminated = np.zeros(len(table), np.bool_)
    terminated[last_rows] = endings.terminated
    is_done = index.done.fill_null(False).to_numpy()[last_rows]
    if not (step == 0).any():
        raise TrajframeError("no episode has its step 0, so it is not known where episodes begin.")

    states, masks = table["state"], _masks(table)
    successor = np.arange(1, len(table) + 1)
    successor[last_rows] = -1
    # No mask is stored for a final state, so under masks nobody knows what a policy would do there.
    if masks is None and len(ends := last_rows[endings.has_final]):
        successor[ends] = len(table) + np.arange(len(ends))
        states = pl.concat([states, as_states(endings.finals, states.dtype)], rechunk=True)
    logprob = table["logprob"] if "logprob" in table and not table["logprob"].has_nulls() else None
    if horizon is None:
        horizon = _time_limit(runs, step[last_rows] + 1, is_done & ~endings.terminated)
    return Transitions(
        states=states,
        masks=masks,
        actions=table["action"],
        reward=_finite(table["reward"], reward),
        logprob=None if logprob is None else logprob.cast(pl.Float64).to_numpy(),
        step=step,
        episode=np.repeat(np.arange(len(last_rows)), lengths),
        successor=successor,
        terminated=terminated,
        last_rows=last_rows,
        is_complete=is_done & (step[last_rows] + 1 == lengths),
        gamma=gamma,
        horizon=math.inf if horizon == math.inf else require_whole("horizon", horizon, most=10**9),
        info=runs[0].info,
    )


def _stored_gamma(runs: Sequence[Run]) -> float:
    gammas = {run.info.gamma for run in runs if run.info.gamma is not None}
    if len(gammas) > 1:
        raise TrajframeError(f"the runs have different discounts ({listed(sorted(gammas))}). Pass {option('gamma')}.")
    if not gammas:
        note(f"the steps do not record a discount, so γ is {DEFAULT_GAMMA}. Pass {option('gamma')} for another.")
    return gammas.pop() if gammas else DEFAULT_GAMMA


def _time_limit(runs: Sequence[Run], lengths: Integers, is_truncated: Flags) -> float:
    """The length at which episodes were truncated; if none came that far, the limit that the runs record."""
    longest = int(lengths.max())
    if (lengths[is_truncated] == longest).any():
        return longest
    return max((limit for run in runs if (limit := run.info.max_episode_steps or 0) >= longest), default=math.inf)


def _table(runs: Sequence[Run], reward: str, seed: int) -> pl.DataFrame:
    frames = [_columns(run.steps, reward).with_columns(run=pl.lit(number)) for number, run in enumerate(runs)]
    try:
        rows = pl.concat(frames, how="diagonal_relaxed")
        rows.collect_schema()
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"the runs' states or actions differ in type. Choose with {option('run')}.") from error
    total = sum(frame.select(pl.len()).collect().item() for frame in frames)
    if not total:
        raise TrajframeError("there are no steps to estimate from.")
    head = rows.select("state").head(64).collect()
    most = min(MOST_ROWS, MOST_BYTES * len(head) / max(head.estimated_size(), 1))
    if total > most:
        frames = [each.filter(pl.struct("run", "episode").hash(seed) < int(2**64 * (most / total))) for each in frames]
    table = pl.concat([frame.collect() for frame in frames], how="diagonal_relaxed").sort(KEY).rechunk()
    if table.is_empty():
        raise TrajframeError(f"these episodes are too long to hold: at most {counted(int(most), 'step')} fit.")
    if total > most:
        note(f"the estimate is from a random sample of episodes, with {len(table):,} of the {total:,} steps.")
    return table


def _columns(steps: pl.LazyFrame, reward: str) -> pl.LazyFrame:
    schema = steps.collect_schema()
    if reward not in schema and role_of(reward) == "reward" and "reward" in schema:
        reward = "reward"  # importing has renamed it
    present = [name for name, dtype in schema.items() if dtype != pl.Null]
    require_columns(present, ["state", "action", reward], "estimate")
    if not holds_numbers(schema[reward]):
        raise TrajframeError(f"{reward} holds {schema[reward]}, but an estimate needs a number on each step.")
    optional = [name for name in ("final_state", "logprob", MASK_COLUMN) if name in present]
    return with_keys(steps).select(*KEY, *FLAGS, "state", "action", *optional, reward=pl.col(reward).cast(pl.Float64))


def _masks(table: pl.DataFrame) -> pl.Series | None:
    if not has_masks(table.schema, is_expected=False) or (missing := table[MASK_COLUMN].null_count()) == len(table):
        return None
    if missing:
        raise TrajframeError(f"{MASK_COLUMN} is null on {counted(missing, 'step')}. Use runs that all have masks.")
    return table[MASK_COLUMN]


def _finite(column: pl.Series, name: str) -> Floats:
    numbers: Floats = column.to_numpy()
    if count := int(np.count_nonzero(~np.isfinite(numbers))):
        raise TrajframeError(f"{name} is null, NaN or infinite on {counted(count, 'step')}. Filter out their episodes.")
    return numbers
