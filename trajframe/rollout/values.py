"""The value columns of a block's round, from a critic or from the policy itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.types import Flags, Floats
from trajframe.nets.critic import Critic
from trajframe.nets.model import CHUNK_ROWS
from trajframe.rollout.behaviors import FunctionCritic
from trajframe.table import spaces
from trajframe.table.spaces import SpaceValues


def critic_columns(
    critic: Critic | FunctionCritic,
    states: SpaceValues,
    next_states: Sequence[SpaceValues],
    step: NDArray[np.int32],
    is_final: Flags,
    terminated: Flags,
) -> dict[str, Any]:
    """The fields of a `StepBatch`, for a [ticks, lanes] grid. `states` are flattened, and `next_states` by tick."""
    values = _grid_values(critic, states, step)
    finals = np.zeros((*step.shape, values.shape[1]), np.float32)
    goes_on = is_final & ~terminated
    if ticks := np.flatnonzero(goes_on.any(axis=1)).tolist():
        after = _grid_values(critic, spaces.concatenate([next_states[tick] for tick in ticks]), step[ticks] + 1)
        finals[goes_on] = after[goes_on[ticks].ravel()]
    finals = finals.reshape(values.shape)[is_final.ravel()]
    return {"value": values[:, -1], "value_heads": values, "final_value": finals[:, -1], "final_value_heads": finals}


def _grid_values(critic: Critic | FunctionCritic, states: SpaceValues, step: NDArray[np.int32]) -> Floats:
    """Each tick is a product of its own, so its bits do not depend on how the ticks fall into rounds."""
    ticks, lanes = step.shape
    together, pieces = max(1, CHUNK_ROWS // lanes) if isinstance(critic, Critic) else 1, []
    for first in range(0, ticks, together):
        some = spaces.take(states, slice(first * lanes, (first + together) * lanes))
        if isinstance(critic, Critic):
            inputs = critic.inputs(some)
            pieces.append(critic.values(inputs.reshape(-1, lanes, inputs.shape[1]), step[first : first + together]))
        else:
            pieces.append(critic.heads(some))
    return np.concatenate(pieces).reshape(ticks * lanes, -1)


def policy_columns(
    values: Floats, after: Sequence[Floats | None], is_final: Flags, terminated: Flags
) -> dict[str, Any]:
    """The same, from a policy's own `values`. `after` has, by tick, the next states' values, or NaN if unknown."""
    finals = np.full(is_final.shape, np.nan, np.float32)
    for tick, known in enumerate(after):
        if known is not None:
            finals[tick] = known
    finals = np.where(terminated, np.float32(0), finals)[is_final]
    return {"value": values, "final_value": np.ma.array(finals, mask=np.isnan(finals))}
