"""The columns that a rollout stores only when it is asked to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trajframe.envs.infos import InfoColumns, info_columns
from trajframe.envs.masks import MaskSource, find_mask
from trajframe.envs.task import Task
from trajframe.errors import argument, note, option
from trajframe.nets.masks import MASK_COLUMN
from trajframe.table.schema import LANE_COLUMN

RESET_SEED_COLUMN = "reset_seed"


@dataclass(frozen=True)
class ChosenColumns:
    """`info` has keys of what `step` returns, and `state_info` of what comes with a state. Actions follow `mask`."""

    info: tuple[str, ...] = ()
    state_info: tuple[str, ...] = ()
    mask: MaskSource | None = None
    lane: bool = False
    reset_seed: bool = False

    @classmethod
    def of(
        cls,
        task: Task,
        *,
        info: Iterable[str] = (),
        state_info: Iterable[str] = (),
        action_mask: str | None = None,
        lane_column: bool = False,
        reset_seed: bool = False,
    ) -> "ChosenColumns":
        """From the user's arguments, which are checked."""
        of_step, of_state = info_columns(info, state_info)
        if MASK_COLUMN in of_step.keys and action_mask is None:
            note(
                f"{argument('info')} stores the {MASK_COLUMN} of the next state. For that of each row's own, use "
                f"{option('action_mask')} or {option('state_info')}."
            )
        return cls(of_step.keys, of_state.keys, find_mask(task, action_mask), bool(lane_column), reset_seed)

    def infos(self) -> tuple[InfoColumns, InfoColumns]:
        """New builders for the columns of `info` and of `state_info`."""
        return info_columns(self.info, self.state_info, taken=self._own_names)

    @property
    def names(self) -> list[str]:
        return [*self._own_names, *(name for each in self.infos() for name in each.names)]

    @property
    def _own_names(self) -> list[str]:
        return (
            [MASK_COLUMN] * (self.mask is not None) + [LANE_COLUMN] * self.lane + [RESET_SEED_COLUMN] * self.reset_seed
        )

    def settings(self) -> dict[str, Any]:
        """As a run records them."""
        key = self.mask and self.mask.key
        return {"info": self.info, "state_info": self.state_info, "action_mask": key, "lane_column": self.lane}
