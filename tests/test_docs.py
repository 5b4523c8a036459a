"""The README's and the manual's examples, run in order as a reader would run them."""

import re
import shlex
import shutil
import warnings
from dataclasses import fields

import pytest

import trajframe as tj
from tests.running import ROOT
from trajframe.learn.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block fails on a warning of ours, unless a comment above it, <!-- warns: some words -->, expects that one.
BLOCK = re.compile(r"(?:<!-- (not run|warns: [^\n]*?) -->\n+)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """Each block that is run: its language, its text, and the words of the warning that it should give."""
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, text, remark.removeprefix("warns: ")) for remark, language, text in found if remark != "not run"]


def commands(text):
    lines = re.findall(r"(?:^|&& )trajframe (.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent.name != "data" and blocks(page)], ids=page_name)
def test_the_examples_run_with_no_unexpected_warning(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, text, expected in blocks(page):
        if language == "python":
            with warnings.catch_warnings(record=True, action="always") as caught:
                exec(compile(text, str(page), "exec"), namespace)
            given = [str(each.message) for each in caught if each.category is tj.TrajframeWarning]
        else:
            results = [cli(*command) for command in commands(text)]
            assert all(result.stdout for result in results)
            given = [line for result in results for line in result.stderr.splitlines() if line.startswith("warning:")]
        assert bool(given) == bool(expected) and all(expected in warning for warning in given), (text, given)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_explains_every_training_setting():
    manual = (ROOT / "docs/reference/api.md").read_text("utf-8")
    section = manual.split("### tj.train\n")[1].split("\n### ")[0]
    assert [entry.name for entry in fields(Settings) if not re.search(rf"\b{entry.name}`?: \w", section)] == []
