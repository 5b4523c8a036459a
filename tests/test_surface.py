"""The released surface: every public name with its parameters, and every command's flags."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import trajframe as tj
from trajframe.cli.app import app

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def find(name):
    found = tj
    for part in name.split("."):
        found = getattr(found, part)
    return found


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_released_name_takes_what_it_took(name):
    """`positional` are in order, `defaults` are as `repr` gives them, and `keywords` once hid in `**options`."""
    found, released = find(name), RELEASED["python"][name]
    if released is None:
        assert found is not None
        return
    parameters = inspect.signature(found).parameters
    positional = [each.name for each in parameters.values() if each.kind in POSITIONAL]
    assert positional[: len(released["positional"])] == released["positional"]
    required = {
        each.name
        for each in parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    assert required <= set(released["required"])
    assert set(released["required"]) <= set(parameters)
    assert {key: repr(parameters[key].default) for key in released["defaults"]} == released["defaults"]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    assert takes_any or set(released.get("keywords", ())) <= set(parameters)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_keeps_its_flags(name):
    command, released = typer.main.get_command(app).commands[name], RELEASED["commands"][name]
    options = [each for each in command.params if each.param_type_name == "option"]
    assert set(released["flags"]) <= {flag for each in options for flag in each.opts + each.secondary_opts}
    assert {each.opts[0] for each in options if each.required} <= set(released["required"])
    assert len(command.params) - len(options) == released["arguments"]
