"""docs/reference/api.md is current, and the docstrings' examples run."""

import doctest
import inspect

import numpy as np
import polars as pl
import pytest

import trajframe as tj
from docs import make_reference

NAMES = {name: thing for things in make_reference.public_names().values() for name, thing in things.items()}
ENTRIES = NAMES | dict(member for name, thing in NAMES.items() for member in make_reference.members(name, thing))
WITH_EXAMPLES = [name for name, thing in ENTRIES.items() if ">>>" in (thing.__doc__ or "")]


def test_the_reference_is_current():
    page = make_reference.PAGE.read_text(encoding="utf-8")
    assert page == make_reference.reference(), "run: python docs/make_reference.py"


def test_every_function_has_an_example():
    functions = {name for name, thing in NAMES.items() if not inspect.isclass(thing)}
    assert sorted(functions - set(WITH_EXAMPLES)) == []


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote", "error::trajframe.TrajframeWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("SB3" in name)) for name in WITH_EXAMPLES]
)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.cleandoc(ENTRIES[name].__doc__)
    example = doctest.DocTestParser().get_doctest(text, {"tj": tj, "pl": pl, "np": np}, name, None, 0)
    said = []
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(
        example, out=said.append
    )
    assert outcome.attempted
    assert not outcome.failed, "".join(said)
