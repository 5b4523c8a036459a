"""One recording: its steps on their way to a run's files, whatever kind of environment they come from."""

import concurrent.futures.thread  # noqa: F401  closing may load libraries that import it, which Python forbids at exit
import copy
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns, info_columns
from trajframe.envs.task import as_given
from trajframe.envs.vectors import host
from trajframe.errors import TrajframeError, require_whole, warn
from trajframe.record.metrics import MetricsLog
from trajframe.record.steps import ESTIMATES, LaneFlags, RecordedStep, copier, joined, to_batch
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.sink import Sink
from trajframe.store.writer import RunWriter
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch
from trajframe.table.schema import COLUMNS, LANE_COLUMN
from trajframe.table.space_json import space_to_json
from trajframe.table.spaces import Space, SpaceValues, arrow_type, leaves

BATCH_BYTES = 2 * 2**20
BATCH_SECONDS = 2.0
_VECTOR_ARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")


def chosen_columns(info: Iterable[str], state_info: Iterable[str], lane_column: bool) -> ChosenColumns:
    return ChosenColumns(InfoColumns(info).keys, InfoColumns(state_info).keys, lane=bool(lane_column))


class Recording:
    """Keeps steps as they are and hands them on in batches. The latest stays, as it may yet be annotated or cut."""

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
        self.copy_action = copier(self.action_space, lanes)
        reserved = {*reserved, *([LANE_COLUMN] if columns.lane else [])}
        self.infos, self.state_infos = info_columns(columns.info, columns.state_info, taken=reserved)
        self.keeps_infos = bool(columns.info or columns.state_info)
        self._filled_in = {*COLUMNS, *reserved, *self.infos.names, *self.state_infos.names}
        self.iteration, self._has_iterations = 0, False
        self._next_annotations: dict[str, Any] | None = None
        self.next_resets: dict[int, bytes] | None = None
        self._annotated_columns: dict[str, InfoColumns] = {}
        self._lanes, self._lane_column, self._midway_lanes = lanes, columns.lane, midway_lanes
        self.global_step = self._batched_steps = first_global_step
        settings = {**info.settings, "lanes": lanes or 1}
        info = replace(info, action_space=space_to_json(self.action_space), settings=settings)
        self._writer = RunWriter.create(out, info, name=info.run)
        self.path: Path = self._writer.folder
        self._writer.folder = self.path.absolute()  # the caller may change its working folder
        self.metrics = MetricsLog(self._writer.folder)
        self._steps: list[RecordedStep] = []
        self._batch_steps = 1
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._sink: Sink | None = None
        self._is_annotated = False
        self._at_exit = closing_at_exit(self.close)

    def begin(self, state: SpaceValues, seed: object = None) -> None:
        """Take the first observation, which settles the type of `state`. Later calls do nothing."""
        if self._sink is not None or self._closed.is_set():
            return
        self.state_space = as_given(self.state_space, state)
        batch = joined(self.state_space, [state], self._lanes or 1, "an observation")
        step_bytes = sum(array.nbytes + 64 * len(array) for _, array in leaves(self.state_space, batch))
        self._batch_steps = min(4096, 2 + BATCH_BYTES // step_bytes)
        known = self._writer.info
        if known.seed is None and isinstance(seed, int | np.integer):
            known = replace(known, seed=int(seed))
        self._writer.info = replace(known, observation_space=space_to_json(self.state_space))
        own, assembler = (self.state_space, self.action_space), Assembler(midway_lanes=self._midway_lanes)
        self._sink = Sink(self._writer, own, assembler=assembler, lane_column=self._lane_column)
        self._at_exit.cancel()
        self._at_exit = closing_at_exit(self.close)  # this may be a fork of the process that made the recorder
        threading.Thread(target=self._hand_on_in_time, name="trajframe-recorder", daemon=True).start()

    def add(self, step: RecordedStep, real_rows: int) -> None:
        """Take a step, and give it what was announced for the next one."""
        step.iteration = self.iteration
        if self._next_annotations is not None:
            step.annotate(self._next_annotations)
            self._next_annotations = None
        if self.next_resets:
            step.resets, self.next_resets = self.next_resets, None
        self.add_whole(step, real_rows)

    def add_whole(self, step: RecordedStep, real_rows: int = 1) -> None:
        self.global_step += real_rows
        self._steps.append(step)
        if len(self._steps) > self._batch_steps:
            self._hand_on()

    def cut(self, lanes: LaneFlags = True) -> None:
        """The open episodes of `lanes` go no further."""
        with self._lock:
            if self._steps:
                self._steps[-1].cut = self._steps[-1].cut | lanes

    def skip(self, midway_lanes: Collection[int]) -> None:
        """The environment has moved on unseen. Open episodes end, and `midway_lanes` are now partway through others."""
        self.cut()
        self._hand_on(settled=self._steps[-1] if self._steps else None)
        if self._sink is not None:
            self._sink.join_midway(midway_lanes)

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

    def log(self, metrics: Mapping[str, Any]) -> None:
        self.metrics.add(metrics, self.iteration if self._has_iterations else None, self.global_step)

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
                joined(self.action_space, [checked[name]], self._lanes or 1, "the annotated action")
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
        is_sequence = isinstance(value, list | tuple) or np.ndim(value) > 0
        if self._lanes is None or not is_sequence:
            return [value] * (self._lanes or 1)
        if len(value) != self._lanes:
            raise TrajframeError(
                f"{name} has {len(value)} rows. Give one value, or one for each of {self._lanes} environments."
            )
        return list(value)

    def _hand_on(self, *, settled: object = None) -> None:
        """All but the latest step, and that too if it is the `settled` one."""
        with self._lock:
            ready = self._steps[:]
            if ready and ready[-1] is not settled:
                ready.pop()
            # Only by position: the caller's thread may be appending.
            del self._steps[: len(ready)]
            if ready and self._sink is not None:
                self._sink.add(lambda: [self._batch(ready)])
            elif ready and self._closed.is_set():
                warn("the recorder was closed, so later steps are not stored. Wrap the environment again.")

    def _batch(self, steps: list[RecordedStep]) -> StepBatch:
        """On the sink's thread, and in the order of the steps."""
        lanes = self._lanes or 1
        extras = self.infos.columns([row for step in steps for row in step.infos])
        extras |= self.state_infos.columns([row for step in steps for row in step.state_infos])
        absent = [None] * lanes
        for name in dict.fromkeys(name for step in steps if step.annotations for name in step.annotations):
            if name not in ESTIMATES:
                values = [(value,) for step in steps for value in (step.annotations or {}).get(name, absent)]
                extras |= self._annotated_columns.setdefault(name, InfoColumns([name])).columns(values)
        own = self.state_space, self.action_space
        batch = to_batch(steps, *own, lanes=lanes, first_global_step=self._batched_steps, extras=extras)
        self._batched_steps += len(batch)
        return batch

    def _hand_on_in_time(self) -> None:
        """So that finished episodes reach the disk while the caller is busy elsewhere."""
        waited = None
        while not self._closed.wait(BATCH_SECONDS):
            latest = self._steps[-1] if self._steps else None
            is_over = latest is not None and latest is waited and np.all(latest.terminated | latest.truncated)
            try:
                self._hand_on(settled=latest if is_over and not self._is_annotated else None)
            except Exception:  # the sink raises it again, on the caller's thread
                return
            waited = latest

    def close(self, status: str = "finished") -> None:
        """Store everything, with open episodes as unfinished. Later calls do nothing."""
        if self._closed.is_set():
            return
        self._closed.set()
        self._at_exit.cancel()
        if self._sink is None:
            return self._writer.close()
        self.cut()
        self._hand_on(settled=self._steps[-1] if self._steps else None)
        with self._lock:
            sink, self._sink, self._batch_steps = self._sink, None, 1
        sink.close(status)
        self.metrics.publish()
        if self._writer.folder.exists():
            self._warn_of_missing_columns()

    def _warn_of_missing_columns(self) -> None:
        self.infos.warn_of_unseen()
        self.state_infos.warn_of_unseen()
        if (reward := self._writer.info.reward_column) not in {*self._filled_in, *self._annotated_columns}:
            warn(f"reward_column is {reward!r}, but no step has it. After each step, call annotate_last({reward}=...).")


def closing_at_exit(close: Callable[[str], None], priority: int = 10) -> Finalize:
    """Unlike atexit's, this runs when a multiprocessing child ends too, and never in a child for its parent."""
    return Finalize(None, lambda: close(status_after(getattr(sys, "last_value", None))), exitpriority=priority)


def status_after(error: BaseException | None) -> str:
    return "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def warn_of_altering_wrappers(description: str, remedy: str) -> None:
    """`description` is the environment as it prints itself, which names its wrappers, in another process too."""
    if found := dict.fromkeys(re.findall(r"\w*(?:Normali[sz]e|ClipReward|ScaleReward|RewardScal)\w*", description)):
        warn(f"recording outside {' and '.join(found)}: what is stored is not what the environment gave. {remedy}")


def identity(spec: object, description: str) -> dict[str, Any]:
    """A `RunInfo`'s `env` and `env_args`.

    With no spec, the id is CartPole-v1 from <TimeLimit<CartPoleEnv<CartPole-v1>>>, or MyEnv from <MyEnv instance>.
    """
    if isinstance(spec, EnvSpec):
        return {"env": spec.id, "env_args": {key: x for key, x in spec.kwargs.items() if key not in _VECTOR_ARGS}}
    return {"env": description.rpartition("<")[2].rstrip(">").removesuffix(" instance")}
