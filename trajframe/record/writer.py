"""`Writer`: stores the [T, N] chunks of a batched or compiled loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from trajframe.envs.vectors import require_mode
from trajframe.errors import TrajframeError, require_between, require_whole, warn
from trajframe.record.chunks import BadChunk, ChunkFormat, Columns, chunk_batch, named_columns
from trajframe.record.open_run import OpenRun
from trajframe.store.entry_names import NAMED_COLUMNS, EntryNames, with_names
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.store.sink import Sink, status_after
from trajframe.table import spaces
from trajframe.table.batch import StepBatch
from trajframe.table.copies import host
from trajframe.table.spaces import SpaceValues


class Writer:
    """Store the steps of your own simulator, a chunk of ticks at a time, as a new run in the folder `out`.

    Episodes go on from one chunk into the next. Closing the writer, or leaving Python, stores open episodes as
    unfinished.

    name, group, tags, env: labels for the run.
    gamma: the discount that the chunks' values belong to.
    state_names, action_names: as in `tj.collect`.
    autoreset: "next_step" if the row after an episode's end only resets its lane. Such rows are left out. With
        "same_step" or "disabled", every row is a step.
    columns: the chunk's own name for a column, as in {"state": "obs", "reward": "next.reward"}.
    storage_options: for an `out` in object storage, as in `tj.scan`.

    >>> count = np.arange(6).reshape(3, 2)  # 3 ticks of 2 lanes
    >>> chunk = {"state": count, "action": count % 2, "reward": count, "terminated": count == 4}
    >>> with tj.Writer("runs", env="Counter") as writer:
    ...     writer.add(chunk)
    ...     writer.add(chunk)
    >>> tj.episodes(tj.read(writer.path)).select("length", "ending").rows()
    [(3, 'terminated'), (3, 'terminated'), (6, 'unfinished')]
    """

    def __init__(
        self,
        out: StrPath,
        *,
        name: str | None = None,
        group: str | None = None,
        tags: Mapping[str, Any] | None = None,
        env: str | None = None,
        gamma: float | None = None,
        state_names: EntryNames = None,
        action_names: EntryNames = None,
        autoreset: AutoresetMode | str = "same_step",
        columns: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(env, str | None):
            raise TrajframeError(
                f"env is the simulator's name, not a {type(env).__name__}. To wrap one, use tj.Recorder."
            )
        gamma = None if gamma is None else require_between("gamma", gamma, 0, 1)
        info = RunInfo(run=name, group=group, tags=dict(tags or {}), env=env, gamma=gamma, critic="external")
        self._renames = _renames({} if columns is None else columns)
        self._run = _ChunkedRun(
            located(out, storage_options), info, (state_names, action_names), require_mode(autoreset)
        )

    @property
    def path(self) -> AnyPath:
        """The run's folder."""
        return self._run.path

    def add(self, chunk: Any, iteration: int | None = None) -> None:
        """Store T ticks of N lanes. The arrays may be overwritten as soon as this returns.

        `chunk` is a dict, NamedTuple or TensorDict of NumPy, JAX or torch arrays of shape [T, N, ...]. It has `state`,
        `action`, `reward`, and `terminated` and `truncated` (or `done`), which mark an episode's last step. It may have
        `logprob`, `value`, `next_state`, `next_value` and further columns. Only T may differ between chunks.

        `next_state` is what each step led to, before any reset, and `next_value` is its value. They become the final
        columns where an episode or an iteration ends. `iteration` is the training batch, and holds until it is changed.
        """
        self._run.add(chunk, self._renames, iteration)

    def log(self, **metrics: Any) -> None:
        """Add numbers such as `kl` and `entropy` to the run's metrics, as `Recorder.log` does."""
        self._run.log(metrics)

    def close(self) -> None:
        """Store everything, and wait until it is on disk."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        self._run.close(status_after(error))

    def __reduce__(self) -> Any:
        raise TrajframeError("a writer cannot be pickled. Make one in each process; they can share one out folder.")


def _renames(columns: Mapping[str, str]) -> dict[str, str]:
    """Each column's name by the chunk's own."""
    is_sound = isinstance(columns, Mapping) and all(isinstance(x, str) for x in (*columns, *columns.values()))
    if not is_sound or len(set(columns.values())) < len(columns):
        raise TrajframeError(
            f'columns must give each column an array of its own, as in {{"state": "obs"}}, not {columns!r}.'
        )
    return {own: column for column, own in columns.items()}


class _ChunkedRun(OpenRun):
    """Gives each chunk to the sink in one call, so that Ctrl-C leaves it stored whole or not at all."""

    def __init__(self, out: StrPath, info: RunInfo, names: tuple[EntryNames, EntryNames], mode: AutoresetMode) -> None:
        self._names, self._has_reset_rows = names, mode is AutoresetMode.NEXT_STEP
        self._format: ChunkFormat | None = None
        self._reset_rows: _ResetRows | None = None
        # Of the latest tick: which lanes ended an episode, and what the steps led to, if that is known.
        self._has_ended: NDArray[np.bool_] | None = None
        self._next_state: SpaceValues = None
        self._was_refused = self._was_interrupted = False
        self._chunk_bytes = 0
        super().__init__(out, info)

    def add(self, chunk: Any, renames: Mapping[str, str], iteration: Any) -> None:
        try:
            self._require_own_process()
            if self._is_closing:
                raise TrajframeError("the writer is closed, so this chunk was not stored. Make a new writer.")
            sink = self._submit(named_columns(chunk, renames), iteration)
        except TrajframeError:
            self._was_refused = True
            raise
        except BaseException as error:
            self._was_interrupted, self._status = True, status_after(error)
            raise
        sink.check(batch_bytes=self._chunk_bytes)

    def _submit(self, columns: Columns, iteration: Any) -> Sink:
        """Nothing changes until the chunk has passed every check."""
        format_ = self._format or ChunkFormat(columns)
        columns, lanes = format_.conformed(columns), format_.lanes
        batch = chunk_batch(columns, lanes, iterations := self._iterations(columns, iteration, lanes))
        has_gap = self._was_interrupted or (self._was_refused and self._has_jumped(batch, lanes))
        is_real = self._real_rows(batch, lanes, has_gap)
        sink = self._sink or self._begin(format_, columns)
        if not len(batch):
            return sink
        if has_gap:
            self._split_episodes(sink, lanes)

        batch = replace(batch, global_step=self.global_step + np.cumsum(is_real) - 1)
        self.global_step += (steps := int(np.count_nonzero(is_real)))
        self.iteration = int(iterations[-1])
        self._has_iterations |= iteration is not None or "iteration" in columns
        self._has_ended, self._chunk_bytes = batch.done[-lanes:], len(batch) * format_.step_bytes
        self._next_state = _last_finals(batch, lanes) if "next_state" in columns else None
        if self._reset_rows is None:
            sink.add_lazily(lambda: [_with_null_finals(batch).filter(is_real)], steps)
        else:
            self._reset_rows.submit(sink, batch, is_real)
        self._was_refused = self._was_interrupted = False
        return sink

    def _begin(self, format_: ChunkFormat, columns: Columns) -> Sink:
        types = dict(zip(NAMED_COLUMNS, map(spaces.arrow_type, format_.spaces), strict=True))
        info = replace(self._writer.info, settings={"lanes": format_.lanes})
        info = with_names(info, *self._names, types=types, taken=format_.further)
        format_.tell_of_unused_names()
        lacks_values = "value" in columns and "next_value" not in columns
        if self._has_reset_rows and (lacks_values or "next_state" not in columns):
            self._reset_rows = _ResetRows(format_.lanes, gives_values=lacks_values)
        self._format = format_
        return self._open_sink(info, format_.spaces)

    def _iterations(self, columns: Columns, iteration: Any, lanes: int) -> NDArray[np.int32]:
        if "iteration" not in columns:
            number = self.iteration if iteration is None else np.asarray(host(iteration)).tolist()
            number = require_whole("iteration", number, least=self.iteration, most=2**31 - 1)
            return np.full(len(columns["reward"]), number, np.int32)
        iterations: NDArray[np.int32] = columns["iteration"]
        if iteration is not None:
            raise BadChunk("iteration is both an array of the chunk and an argument of add. Give only one.")
        if (np.diff(iterations, prepend=self.iteration) < 0).any():
            raise BadChunk(f"iteration must never fall, and the run is at {self.iteration}.")
        return iterations

    def _real_rows(self, batch: StepBatch, lanes: int, has_gap: bool) -> NDArray[np.bool_]:
        """Which rows are steps, and do not only reset a lane."""
        if not self._has_reset_rows:
            return np.ones(len(batch), np.bool_)
        before = np.zeros(lanes, np.bool_) if has_gap or self._has_ended is None else self._has_ended
        is_reset = np.concatenate([before, batch.done])[: len(batch)]
        if (is_reset & batch.done).any():
            raise BadChunk(
                'terminated or truncated is true in the row after an end, which with autoreset="next_step" only resets '
                'its lane. If that row is a step, give autoreset="same_step".'
            )
        is_reset[:lanes] |= has_gap  # nobody saw which lanes had just ended
        return ~is_reset

    def _has_jumped(self, batch: StepBatch, lanes: int) -> bool:
        """Whether an open episode's next state is known, and is not the one that `batch` begins in."""
        if self._next_state is None or self._has_ended is None or self._format is None or not len(batch):
            return False
        going_on = np.flatnonzero(~self._has_ended)
        expected, found = (spaces.take(states, going_on) for states in (self._next_state, batch.state))
        return not spaces.are_equal(self._format.spaces[0], expected, found)

    def _split_episodes(self, sink: Sink, lanes: int) -> None:
        warn(
            "a chunk may be missing, since the last call of add() did not return. Each lane's open episode is stored "
            "in two parts, neither complete."
        )
        self._status = "failed" if self._status == "finished" else self._status
        self._submit_rest()
        sink.join_midway(range(lanes))

    def _submit_rest(self) -> None:
        if self._reset_rows is not None and self._sink is not None:
            self._reset_rows.release(self._sink)


class _ResetRows:
    """Reads the final columns that the chunks lack from the row that resets a lane, which holds the final state.

    A step that ends an episode in a chunk's last tick waits for the next chunk.
    """

    def __init__(self, lanes: int, *, gives_values: bool) -> None:
        self._lanes, self._gives_values = lanes, gives_values
        self._waiting_steps = 0
        self._waiting: list[StepBatch] = []  # changed only on the sink's thread, where Ctrl-C does not land

    def submit(self, sink: Sink, batch: StepBatch, is_real: NDArray[np.bool_]) -> None:
        waits = is_real & batch.done
        waits[: -self._lanes] = False
        released, self._waiting_steps = self._waiting_steps, int(waits.sum())
        steps = released + int(is_real.sum()) - self._waiting_steps
        sink.add_lazily(lambda: self._completed(batch, is_real & ~waits, waits), steps)

    def release(self, sink: Sink) -> None:
        """No chunk follows, so the waiting steps are stored as they are."""
        steps, self._waiting_steps = self._waiting_steps, 0
        sink.add_lazily(lambda: list(map(_with_null_finals, self._take_waiting())), steps)

    def _take_waiting(self) -> list[StepBatch]:
        waiting, self._waiting = self._waiting, []
        return waiting

    def _completed(self, batch: StepBatch, ready: NDArray[np.bool_], waits: NDArray[np.bool_]) -> list[StepBatch]:
        for earlier in (waiting := self._take_waiting()):
            self._fill(earlier, np.arange(len(earlier)), batch, earlier.lane)
        ended = np.flatnonzero(batch.done[: -self._lanes])
        self._fill(batch, ended, batch, ended + self._lanes)
        self._waiting = [batch.filter(waits)] if waits.any() else []
        return list(map(_with_null_finals, [*waiting, batch.filter(ready)]))

    def _fill(self, batch: StepBatch, rows: NDArray[np.int64], resets: StepBatch, reset_rows: NDArray[Any]) -> None:
        """Overwrite the final columns of `rows` of `batch` with the state and value in `reset_rows` of `resets`."""
        finals = np.searchsorted(batch.final_rows, rows)
        if batch.lacks_final_state is not None:
            batch.lacks_final_state[rows] = False
            states = spaces.take(resets.state, reset_rows)
            spaces.map_batches(lambda final, state: final.__setitem__(finals, state), batch.final_state, states)
        if self._gives_values:
            # A later iteration's value is another critic's.
            same_critic = batch.column("iteration")[rows] == resets.column("iteration")[reset_rows]
            usable = same_critic & ~batch.terminated[rows]
            batch.column("final_value")[finals[usable]] = resets.column("value")[reset_rows[usable]]


def _last_finals(batch: StepBatch, lanes: int) -> SpaceValues:
    return spaces.take(batch.final_state, slice(-lanes, None))


def _with_null_finals(batch: StepBatch) -> StepBatch:
    if batch.final_value is None:
        return batch
    return replace(batch, final_value=np.ma.masked_array(batch.final_value, np.isnan(batch.final_value)))
