"""The README's and the manual's examples, run in order as a reader would run them."""

import re
import shlex
import shutil
from dataclasses import fields

import pytest

from tests.running import ROOT
from trajframe.learn.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    """Python blocks, and the `trajframe` commands of shell blocks."""
    for skipped, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if skipped:
            continue
        if language == "python":
            yield text
        else:
            commands = re.findall(r"(?:^|&& )trajframe (.*)", text.replace("\\\n", " "), re.MULTILINE)
            yield from (shlex.split(command, comments=True) for command in commands)


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote", "ignore::trajframe.TrajframeWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.parent.name != "data" and any(examples(page))], ids=lambda page: page.name
)
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples(page):
        if isinstance(example, str):
            exec(compile(example, str(page), "exec"), namespace)
        else:
            assert cli(*example).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_names_every_training_setting():
    manual = (ROOT / "docs" / "training.md").read_text(encoding="utf-8") + (ROOT / "docs" / "collecting.md").read_text(
        encoding="utf-8"
    )
    assert [entry.name for entry in fields(Settings) if entry.name not in manual.replace("-", "_")] == []
