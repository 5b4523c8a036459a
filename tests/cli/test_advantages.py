import json

from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run


def test_several_discounts_then_other_settings_in_the_same_place(cli, tmp_path):
    steps = tj.read(tj.write(random_run([5, 3]), tmp_path / "runs", info=tj.RunInfo(critic="untrained")))
    result = cli("advantages", "runs", "--out", "out", "--gamma", "0.9", "--gamma", "0.5", "--json")
    assert json.loads(result.stdout)["runs"][0].items() >= {"steps": 8, "gamma": [0.9, 0.5], "lam": 0.95}.items()
    assert "warning: the stored critic of a is untrained" in result.stderr
    assert_frame_equal(tj.read(tmp_path / "out").select("advantage"), steps.select(tj.gae([0.9, 0.5], 0.95)))
    refused = cli("advantages", "runs", "--out", "out", status=2)
    assert "Choose another --out" in refused.stderr
    assert "Traceback" not in refused.stderr
