"""One recording: its steps on their way to a run's files, whatever kind of environment they come from."""

import copy
import re
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns, info_columns
from trajframe.envs.task import as_given
from trajframe.errors import TrajframeError, require_whole, warn
from trajframe.record.open_run import OpenRun
from trajframe.record.steps import ESTIMATES, LaneFlags, RecordedStep, to_batch
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.entry_names import with_names
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.sink import Sink, status_after
from trajframe.table.batch import StepBatch
from trajframe.table.copies import copier, host
from trajframe.table.schema import COLUMNS, LANE_COLUMN
from trajframe.table.space_json import space_to_json
from trajframe.table.spaces import Space, SpaceValues, arrow_type, leaves

BATCH_BYTES = 2 * 2**20
BATCH_SECONDS = 2.0
_VECTOR_ARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")


def chosen_columns(info: Iterable[str], state_info: Iterable[str], lane_column: bool) -> ChosenColumns:
    return ChosenColumns(InfoColumns(info).keys, InfoColumns(state_info).keys, lane=bool(lane_column))


class Recording(OpenRun):
    """Keeps steps as they are, and gives them to a `Sink` in batches. The latest stays, to be annotated or cut.

    A recorder calls `check` before it steps or resets its environment, and `add` or `restart` afterwards. If anything
    raises in between, it calls `break_off`. Ctrl-C may land on any line of these methods without losing an added step.
    """

    def __init__(
        self,
        out: StrPath,
        info: RunInfo,
        spaces: tuple[Space, Space],
        columns: ChosenColumns,
        *,
        lanes: int | None,
        first_global_step: int = 0,
        midway_lanes: Collection[int] = (),
        reserved: Collection[str] = (),
    ) -> None:
        """`lanes` is None for a single environment, whose annotations have no axis of lanes.

        `midway_lanes` are those whose episodes are already under way. The caller fills in the `reserved` columns.
        """
        self.state_space, self.action_space = spaces
        arrow_type(self.state_space), arrow_type(self.action_space)  # refuses a space that cannot be stored
        self.copy_action = copier(self.action_space, lanes, "an action")
        self.copy_state = copier(self.state_space, lanes, "an observation")
        reserved = {*reserved, *([LANE_COLUMN] if columns.lane else [])}
        self.infos, self.state_infos = info_columns(columns.info, columns.state_info, taken=reserved)
        self.keeps_infos = bool(columns.info or columns.state_info)
        self._filled_in = {*COLUMNS, *reserved, *self.infos.names, *self.state_infos.names}
        self._next_annotations: dict[str, Any] | None = None
        self.next_resets: dict[int, bytes] | None = None
        self._annotated_columns: dict[str, InfoColumns] = {}
        self._lanes, self._lane_column, self._midway_lanes = lanes, columns.lane, set(midway_lanes)
        settings = {**info.settings, "lanes": lanes or 1}
        state_space, action_space = map(space_to_json, spaces)
        info = replace(info, observation_space=state_space, action_space=action_space, settings=settings)
        info = with_names(info, info.state_names, info.action_names, taken=self._filled_in)
        self._steps: list[RecordedStep] = []
        self._batch_steps, self._annotated_bytes = 1, 0
        self._lock = threading.Lock()
        self._untold: list[Any] = []
        self._is_annotated = False
        self._break_status: str | None = None  # set while the environment's state is unknown
        super().__init__(out, info)
        self.global_step = self._batched_until = first_global_step

    def begin(self, state: SpaceValues, seed: object = None) -> None:
        """Take the first observation, which settles the type of `state`. Later calls do nothing."""
        if self._sink is not None or self._is_closing:
            return
        self.state_space = as_given(self.state_space, state)
        step_bytes = sum(array.nbytes for _, array in leaves(self.state_space, state)) + 64 * (self._lanes or 1)
        self._batch_steps = min(4096, 2 + BATCH_BYTES // step_bytes)
        known = self._writer.info
        if known.seed is None and isinstance(seed, int | np.integer):
            known = replace(known, seed=int(seed))
        known = replace(known, observation_space=space_to_json(self.state_space))
        sink = self._open_sink(known, (self.state_space, self.action_space), lane_column=self._lane_column)
        self._untold = sink.untold
        threading.Thread(target=self._submit_on_time, args=(sink,), name="trajframe-recorder", daemon=True).start()

    def check(self) -> None:
        """Submit a full batch, and raise what has gone wrong on other threads. No step is lost if this raises."""
        extra_bytes = self.infos.copied_bytes + self.state_infos.copied_bytes + self._annotated_bytes
        if self._untold or len(self._steps) > self._batch_steps or extra_bytes > BATCH_BYTES:
            self._require_own_process()
            self.infos.copied_bytes = self.state_infos.copied_bytes = self._annotated_bytes = 0
            self._submit()
            if self._sink is not None:
                self._sink.check()

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.Lock()
        if self._is_foreign:
            self._batch_steps = -1  # so that `check` looks at once

    def add(self, step: RecordedStep, real_rows: int) -> None:
        """Take a step, and give it what was announced for the next one."""
        step.iteration = self.iteration
        if self._next_annotations is not None:
            step.annotate(self._next_annotations)
            self._next_annotations = None
        if self.next_resets:
            step.resets, self.next_resets = self.next_resets, None
        if self._break_status is not None:
            return self._add_without_state(step, real_rows, self._break_status)
        if self._midway_lanes:
            self.join_midway(self._midway_lanes)
            self._midway_lanes = set()
        self.add_whole(step, real_rows)

    def add_whole(self, step: RecordedStep, real_rows: int = 1) -> None:
        """Take a step that has all its columns. One that comes a second time, after Ctrl-C, is ignored."""
        if step.global_step < 0:
            step.global_step = self.global_step
            self.global_step += real_rows
            self._steps.append(step)

    def _add_without_state(self, step: RecordedStep, real_rows: int, status: str) -> None:
        """The first step after a break is not stored, since nobody saw the state that it began in."""
        step.is_real = False
        self.add_whole(step, real_rows)
        has_ended = np.broadcast_to(step.terminated | step.truncated, self._lanes or 1)
        self._midway_lanes, self._break_status = set(np.flatnonzero(~has_ended).tolist()), None
        self.warn_of_gap(status)

    def warn_of_gap(self, status: str) -> None:
        """The loop has gone on after a break with no reset, so the run ends with `status`."""
        self._status = status
        warn(
            "the last call of step() or reset() did not return, so the environment may have moved unseen. Its open "
            "episodes are stored in two parts, neither complete, without the steps between. Reset after such an error."
        )

    def break_off(self, error: BaseException) -> None:
        """`error` stopped a step or a reset, and the environment may have moved. The open episodes end here."""
        self._break_status, self._next_annotations, self.next_resets = status_after(error), None, None
        self.cut()
        self.mark_status(error)

    def mark_status(self, error: BaseException) -> None:
        """Ctrl-C and a refused value may each cost a step. An environment's own error is for the caller to judge."""
        if isinstance(error, KeyboardInterrupt | TrajframeError) and self._status != "failed":
            self._status = status_after(error)

    def restart(self, lanes: LaneFlags = True) -> None:
        """`lanes` have been reset."""
        self.cut(lanes)
        if self._break_status is not None and np.all(lanes):
            self._break_status = None
        if self._midway_lanes:
            self._midway_lanes -= set(np.flatnonzero(np.broadcast_to(lanes, self._lanes or 1)).tolist())

    def cut(self, lanes: LaneFlags = True) -> None:
        """The open episodes of `lanes` go no further."""
        with self._lock:
            if self._steps:
                self._steps[-1].cut = self._steps[-1].cut | lanes

    def skip(self, midway_lanes: Collection[int]) -> None:
        """The environment has moved on unseen. Open episodes end, and `midway_lanes` are now partway through others."""
        self.cut()
        self._midway_lanes = set(midway_lanes)

    def abandon(self, lanes: Collection[int]) -> None:
        """The open episodes of `lanes` are stored as unfinished, whichever step was their last."""
        self._submit_all()
        if self._sink is not None:
            self._sink.abandon(lanes, keep=True)

    def join_midway(self, lanes: Collection[int]) -> None:
        """The next steps of `lanes` belong to episodes whose earlier steps are missing."""
        self._submit_all()
        if self._sink is not None:
            self._sink.join_midway(lanes)

    def annotate(self, columns: Mapping[str, Any]) -> None:
        self._is_annotated = True
        checked = self.checked(columns)
        self.iteration = checked.pop("iteration", self.iteration)
        self._next_annotations = checked if self._next_annotations is None else self._next_annotations | checked

    def annotate_last(self, columns: Mapping[str, Any]) -> None:
        checked = self.checked(columns)
        with self._lock:
            self._is_annotated = True
            if not self._steps:
                raise TrajframeError("annotate_last has no step to annotate. Call it straight after step().")
            self.iteration = checked.get("iteration", self.iteration)
            self._steps[-1].annotate(checked)

    def checked(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of annotations, as `RecordedStep.annotate` takes them."""
        checked = {}
        for name, value in columns.items():
            if value is None:
                continue
            if name in ESTIMATES:
                checked[name] = value if type(value) is float else self._estimate(name, host(value))
            elif name == "action":
                checked[name] = self.copy_action(value)
            elif name == "iteration":
                checked[name], self._has_iterations = require_whole(name, value, least=self.iteration), True
            elif name in self._filled_in:
                raise TrajframeError(
                    f"the recorder fills in {name} itself. Annotate under another name, such as my_{name}."
                )
            elif name == self._writer.info.reward_column:
                checked[name] = np.broadcast_to(self._estimate(name, host(value), np.float64), self._lanes or 1)
            else:
                checked[name] = self._per_lane(name, host(value))
        return checked

    def _estimate(self, name: str, value: Any, dtype: type = np.float32) -> Any:
        lanes = self._lanes or 1
        try:
            numbers: NDArray[Any] = np.array(value, dtype)
        except (TypeError, ValueError):
            raise TrajframeError(f"{name} must be numbers, not {value!r}.") from None
        if numbers.size != lanes and numbers.ndim:
            advice = " Sum it over the action's entries." if name == "logprob" and numbers.size > lanes else ""
            raise TrajframeError(
                f"{name} has shape {numbers.shape}, but needs one number for each of {lanes} environments.{advice}"
            )
        return numbers.item() if numbers.size == 1 else numbers.reshape(lanes)

    def _per_lane(self, name: str, value: Any) -> list[Any]:
        value = np.array(value) if hasattr(value, "__array__") else copy.deepcopy(value)
        self._annotated_bytes += getattr(value, "nbytes", 0)
        is_sequence = isinstance(value, list | tuple) or np.ndim(value) > 0
        if self._lanes is None or not is_sequence:
            return [value] * (self._lanes or 1)
        if len(value) != self._lanes:
            raise TrajframeError(
                f"{name} has {len(value)} rows. Give one value, or one for each of {self._lanes} environments."
            )
        return list(value)

    def _submit_all(self) -> None:
        self._submit(settled=self._steps[-1] if self._steps else None)

    def _submit(self, *, settled: object = None) -> None:
        """Give the sink all but the latest step, and that too if it is the `settled` one."""
        with self._lock:
            ready = self._steps[:]
            if ready and ready[-1] is not settled:
                ready.pop()
            if ready and self._is_closed:
                warn("the recorder was closed, so later steps are not stored. Wrap the environment again.")
            elif ready and (sink := self._sink) is not None:
                rows = self._global_step_after(ready[-1]) - ready[0].global_step
                sink.add_lazily(lambda: self._batches(ready, sink), rows)
            # Only now, so that Ctrl-C loses none; and by position, since the caller's thread may be appending.
            del self._steps[: len(ready)]

    def _global_step_after(self, step: RecordedStep) -> int:
        return step.global_step + int(np.broadcast_to(step.is_real, self._lanes or 1).sum())

    def _batches(self, steps: list[RecordedStep], sink: Sink) -> list[StepBatch]:
        """On the sink's thread. Steps that were submitted a second time, after Ctrl-C, are left out."""
        if not (steps := [step for step in steps if step.global_step >= self._batched_until]):
            return []
        self._batched_until = self._global_step_after(steps[-1])
        try:
            extras = self._extra_columns(steps)
        except Exception as error:  # the steps themselves are good
            extras = {}
            sink.fail(
                TrajframeError(f"cannot store the infos and annotations of some steps, so they are null: {error}")
            )
        return [to_batch(steps, self.state_space, self.action_space, lanes=self._lanes or 1, extras=extras)]

    def _extra_columns(self, steps: list[RecordedStep]) -> dict[str, Any]:
        extras = self.infos.columns([row for step in steps for row in step.infos])
        extras |= self.state_infos.columns([row for step in steps for row in step.state_infos])
        absent = [None] * (self._lanes or 1)
        for name in dict.fromkeys(name for step in steps if step.annotations for name in step.annotations):
            if name not in ESTIMATES:
                values = [(value,) for step in steps for value in (step.annotations or {}).get(name, absent)]
                extras |= self._annotated_columns.setdefault(name, InfoColumns([name])).columns(values)
        return extras

    def _submit_on_time(self, sink: Sink) -> None:
        """The timer's thread, so that finished episodes reach the disk while the caller is busy elsewhere."""
        waited = None
        while True:
            time.sleep(BATCH_SECONDS)
            if self._is_closing:
                return
            try:
                latest = self._steps[-1] if self._steps else None
                is_over = latest is not None and latest is waited and np.all(latest.terminated | latest.truncated)
                self._submit(settled=latest if is_over and not self._is_annotated else None)
                waited = latest
            except Exception as error:
                return sink.fail(error)

    def _submit_rest(self) -> None:
        with self._lock:
            if self._steps:
                self._steps[-1].is_last = True
        self._submit_all()

    def _close(self, status: str) -> None:
        was_storing = self._sink is not None and not self._is_foreign
        super()._close(status)
        if was_storing and self._writer.folder.exists():
            self._warn_of_missing_columns()

    def _mark_closed(self) -> None:
        self._batch_steps, self._untold = 1, []
        super()._mark_closed()

    def _warn_of_missing_columns(self) -> None:
        self.infos.warn_of_unseen()
        self.state_infos.warn_of_unseen()
        if (reward := self._writer.info.reward_column) not in {*self._filled_in, *self._annotated_columns}:
            warn(f"reward_column is {reward!r}, but no step has it. After each step, call annotate_last({reward}=...).")


def warn_of_altering_wrappers(description: str, remedy: str) -> None:
    """`description` is the environment as it prints itself, which names its wrappers, in another process too."""
    altering = r"\w*(?:Normali[sz]e|ClipReward|ScaleReward|RewardScal|EpisodicLife)\w*"
    if found := dict.fromkeys(re.findall(altering, description)):
        warn(f"recording outside {' and '.join(found)}: what is stored is not what the environment gave. {remedy}")


def identity(spec: object, description: str) -> dict[str, Any]:
    """A `RunInfo`'s `env` and `env_args`.

    With no spec, the id is CartPole-v1 from <TimeLimit<CartPoleEnv<CartPole-v1>>>, or MyEnv from <MyEnv instance>.
    """
    if isinstance(spec, EnvSpec):
        return {"env": spec.id, "env_args": {key: x for key, x in spec.kwargs.items() if key not in _VECTOR_ARGS}}
    return {"env": description.rpartition("<")[2].rstrip(">").removesuffix(" instance")}
