import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from polars.testing import assert_series_equal

import trajframe as tj
from trajframe.table import spaces as columns

IMAGE = spaces.Box(0, 255, (2, 3, 2), np.uint8)
SPACES = [
    spaces.Box(0, 1, (3,)),
    IMAGE,
    spaces.Discrete(1000),
    spaces.MultiBinary(9),
    spaces.Text(5),
    spaces.Dict(image=IMAGE, more=spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 1, (1,))])),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_the_next_state_has_the_type_of_state(space):
    space.seed(0)
    batch = columns.stack(space, [space.sample() for _ in range(7)])
    states, finals = (pl.Series(columns.to_arrow(space, batch, flat=flat)) for flat in (False, True))
    steps = pl.DataFrame(
        {
            "episode": [0, 0, 0, 1, 1],
            "step": [0, 1, 2, 0, 1],
            "state": states[:5],
            "final_state": finals.gather(pl.Series([6, None, 5, None, None])),
        }
    )
    expected = states.gather(pl.Series([1, 2, 5, 4, None])).alias("next_state")
    for order in ([0, 1, 2, 3, 4], [4, 2, 0, 3, 1], []):
        query = steps[order].lazy().select(tj.next_state()) if order else steps.clear().lazy().select(tj.next_state())
        assert query.collect_schema() == {"next_state": states.dtype}
        assert_series_equal(query.collect().to_series(), expected.gather(pl.Series(order, dtype=pl.Int64)))


def test_without_final_states_an_episode_ends_in_null():
    steps = pl.DataFrame({"state": [0, 1, 2, 3], "done": [False, True, False, True]})
    assert steps.select(tj.next_state()).to_series().to_list() == [1, None, 3, None]
