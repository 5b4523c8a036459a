import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_there_are_five_with_pictures_and_no_local_paths():
    assert len(NOTEBOOKS) == 5
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, 4)
        assert count_pictures(notebook) >= 3
        for output in outputs(notebook):
            assert not re.search(
                r"(^|\s)(/\w+){2}|site-packages", output.get("text", "") + output.get("data", {}).get("text/plain", "")
            )


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_without_a_warning_and_draws_what_it_shows(path):
    notebook = nbformat.read(path, 4)
    shown = count_pictures(notebook)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": FOLDER}}).execute()
    assert count_pictures(notebook) == shown
    assert [output["text"] for output in outputs(notebook) if output.get("name") == "stderr"] == []
