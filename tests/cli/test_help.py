"""Every command's help can be scanned at 80 columns, and its example runs."""

import re
import shlex

import pytest
from typer.main import get_command

from trajframe.cli.app import COMMANDS, app


@pytest.fixture
def help_of(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *command: cli(*command, "--help").stdout


def sections(text):
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_stands_once_in_a_short_titled_group_and_says_what_it_takes(name, help_of):
    text = help_of(name)
    groups = [re.findall(r"^  (--[\w-]+)", body, re.MULTILINE) for body in sections(text).values()]
    options = [each for each in get_command(app).commands[name].params if each.param_type_name == "option"]
    assert sorted(flag for group in groups for flag in group) == sorted(["--help", *(each.opts[0] for each in options)])
    assert max(map(len, groups)) <= 8
    assert [each.name for each in options if not each.help or not (each.is_flag or each.metavar)] == []
    assert not re.search(r"[{}]|<(list|int|float|str|path)|\.\.\.\.", text)
    assert max(map(len, text.splitlines())) <= 80


def test_the_usage_line_spells_out_what_is_required(help_of):
    assert help_of("advantages").startswith("Usage: trajframe advantages SOURCE... --out DIR [OPTIONS]\n")


def test_the_list_of_commands_cuts_no_summary_short(help_of):
    assert "..." not in sections(help_of())["Commands"]


@pytest.mark.slow
def test_the_examples_run_in_an_empty_folder_with_no_warning(cli, help_of):
    for name in COMMANDS:
        program, *words = shlex.split(sections(help_of(name))["Example"])
        assert (program, words[0]) == ("trajframe", name)
        result = cli(*words)
        assert result.stdout and "warning:" not in result.stderr, (name, result.stderr)
