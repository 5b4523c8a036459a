"""One recording: its steps on their way to a run's files, whatever kind of environment they come from."""

import concurrent.futures.thread  # noqa: F401  closing may load libraries that import it, which Python forbids at exit
import copy
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajframe.envs.infos import InfoColumns
from trajframe.envs.task import as_given
from trajframe.errors import TrajframeError, require_whole, warn
from trajframe.record.columns import ESTIMATES, STEP_OFFSET, Step, StepColumns, host, joined
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.sink import Sink
from trajframe.store.writer import RunWriter
from trajframe.table import arrow
from trajframe.table.schema import COLUMNS
from trajframe.table.space_json import space_to_json
from trajframe.table.spaces import Space, SpaceValues, arrow_type, leaves

BATCH_BYTES = 2 * 2**20
BATCH_SECONDS = 2.0


class _Episodes:
    """Gives the writer episodes whose `done` and `step` no longer serve the assembler."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer

    @property
    def is_due(self) -> bool:
        return self._writer.is_due

    def add(self, episodes: pa.Table, *, split: tuple[int, ...] = ()) -> None:
        columns = dict(zip(episodes.column_names, episodes.columns, strict=True))
        columns["done"] = arrow.from_numpy(arrow.to_numpy(columns["terminated"]) | arrow.to_numpy(columns["truncated"]))
        if (offset := columns.pop(STEP_OFFSET, None)) is not None:
            columns["step"] = arrow.from_numpy(arrow.to_numpy(columns["step"]) + arrow.to_numpy(offset.is_valid()))
        self._writer.add(pa.table(columns), split=split)

    def close(self, status: str) -> None:
        self._writer.close(status)


class Recording:
    """Keeps steps as they are and hands them on in batches. The latest stays, as it may yet be annotated or cut."""

    def __init__(
        self,
        out: StrPath,
        info: RunInfo,
        spaces: tuple[Space, Space],
        *,
        name: str | None,
        lanes: int | None,
        info_keys: Iterable[str],
        clock: int = 0,
    ) -> None:
        """`lanes` is None for a single environment, whose annotations have no axis of lanes."""
        self.state_space, self.action_space = spaces
        arrow_type(self.state_space), arrow_type(self.action_space)  # refuses a space that cannot be stored
        self.infos, self.iteration = InfoColumns(info_keys), 0
        self.notes: dict[str, Any] | None = None
        self._lanes, self._clock = lanes, clock
        self._writer = RunWriter.create(out, replace(info, action_space=space_to_json(self.action_space)), name=name)
        self.path: Path = self._writer.folder
        self._writer.folder = self.path.absolute()  # the caller may change its working folder
        self._steps: list[tuple[Any, ...]] = []
        self._batch_steps = 1
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._sink: Sink | None = None
        self._is_annotated = False
        self._at_exit = self._close_at_exit()

    def _close_at_exit(self) -> Finalize:
        """Unlike atexit's, this runs when a multiprocessing child ends too, and never in a child for its parent."""
        return Finalize(None, lambda: self.close(status_after(getattr(sys, "last_value", None))), exitpriority=10)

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
        self._columns = StepColumns(self.state_space, self.action_space, self._lanes or 1, self.infos, self._clock)
        self._sink = Sink(_Episodes(self._writer))
        self._at_exit.cancel()
        self._at_exit = self._close_at_exit()  # this may be a fork of the process that made the recorder
        threading.Thread(target=self._hand_on_in_time, name="trajframe-recorder", daemon=True).start()

    def add(self, step: tuple[Any, ...]) -> None:
        """`step` has the fields of a Step. A plain tuple will do, as making one takes a tenth of the time."""
        if self.notes is not None:
            step, self.notes = _annotated(step, self.notes), None
        self._steps.append(step)
        if len(self._steps) > self._batch_steps:
            self._hand_on()

    def cut(self, lanes: Any = True) -> None:
        """The open episodes of `lanes`, a mask, go no further."""
        with self._lock:
            if self._steps:
                latest = Step(*self._steps[-1])
                self._steps[-1] = latest._replace(is_cut=latest.is_cut | lanes)

    def annotate(self, columns: Mapping[str, Any]) -> None:
        self._is_annotated = True
        notes = self._checked(columns)
        self.iteration = notes.pop("iteration", self.iteration)
        self.notes = notes if self.notes is None else self.notes | notes

    def annotate_last(self, columns: Mapping[str, Any]) -> None:
        notes = self._checked(columns)
        with self._lock:
            self._is_annotated = True
            if not self._steps:
                raise TrajframeError("annotate_last has no step to annotate. Call it straight after step().")
            self.iteration = notes.get("iteration", self.iteration)
            self._steps[-1] = _annotated(self._steps[-1], notes)

    def check_action(self, action: SpaceValues) -> None:
        joined(self.action_space, [action], self._lanes or 1, "the annotated action")

    def _checked(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        notes = {}
        for name, value in columns.items():
            if value is None:
                continue
            if name in ESTIMATES:
                notes[name] = value if type(value) is float else self._estimate(name, host(value))
            elif name == "action":
                notes[name] = value
            elif name == "iteration":
                notes[name] = require_whole(name, value, least=self.iteration)
            elif name in COLUMNS or name in self.infos.keys:
                raise TrajframeError(
                    f"the recorder fills in {name} itself. Annotate under another name, such as my_{name}."
                )
            else:
                notes[name] = self._per_lane(name, host(value))
        return notes

    def _estimate(self, name: str, value: Any) -> Any:
        lanes = self._lanes or 1
        try:
            numbers = np.array(value, np.float32)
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
                self._sink.add(lambda: self._columns.rows(ready))
            elif ready and self._closed.is_set():
                warn("the recorder was closed, so later steps are not stored. Wrap the environment again.")

    def _hand_on_in_time(self) -> None:
        """So that finished episodes reach the disk while the caller is busy elsewhere."""
        waited = None
        while not self._closed.wait(BATCH_SECONDS):
            latest = self._steps[-1] if self._steps else None
            is_over = latest is not None and latest is waited and _ends_every_lane(Step(*latest))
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
        if self._writer.folder.exists():
            self.infos.warn_of_unseen()


def _annotated(fields: tuple[Any, ...], notes: dict[str, Any]) -> Step:
    step = Step(*fields)
    own = {name: notes.pop(name) for name in ("action", "iteration") if name in notes}
    return step._replace(**own, notes=notes if step.notes is None else step.notes | notes)


def _ends_every_lane(step: Step) -> bool:
    return bool(np.all(step.terminated | step.truncated))


def status_after(error: BaseException | None) -> str:
    return "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def warn_of_altering_wrappers(description: str, remedy: str) -> None:
    """`description` is the environment as it prints itself, which names its wrappers, in another process too."""
    if found := dict.fromkeys(re.findall(r"\w*(?:Normali[sz]e|ClipReward|ScaleReward|RewardScal)\w*", description)):
        warn(f"recording outside {' and '.join(found)}: what is stored is not what the environment gave. {remedy}")


def environment_id(description: str) -> str:
    """CartPole-v1 from <TimeLimit<CartPoleEnv<CartPole-v1>>>, or MyEnv from <MyEnv instance>."""
    return description.rpartition("<")[2].rstrip(">").removesuffix(" instance")
