import runpy

import numba
import pytest

SOURCE = """
from trajframe.kernels.jit import kernel

@kernel
def add(x):
    return x + 0x1234567
"""
DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: bytes(range(256)) * 4,
    "another constant": lambda data: data.replace((0x1234567).to_bytes(4, "little"), bytes(4)),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Call a kernel as a new process would. Gives its result, and whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "adding.py").write_text(SOURCE)

    def call():
        add = runpy.run_path(str(tmp_path / "adding.py"), run_name=__name__)["add"]
        return add(1), bool(add.stats.cache_hits)

    return call


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [*(("nbc", each) for each in DAMAGE), ("nbi", "empty"), ("nbi", "truncated"), ("nbi", "garbage")],
)
def test_a_damaged_cache_is_compiled_again_and_mended(load, tmp_path, suffix, damage):
    assert load() == (0x1234568, False)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert load()[0] == 0x1234568
    assert load() == (0x1234568, True)


def test_a_cache_that_cannot_be_written_is_done_without(load, tmp_path):
    load()
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert load() == (0x1234568, False)


def test_a_kernel_is_compiled_again_when_one_that_it_calls_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "calling.py").write_text(SOURCE.replace("def add", "def outer").replace("x + 0x1234567", "add(x)"))

    def call(source):
        (tmp_path / "adding.py").write_text(source)
        callee = runpy.run_path(str(tmp_path / "adding.py"), run_name=__name__)
        outer = runpy.run_path(str(tmp_path / "calling.py"), {"add": callee["add"]}, run_name=__name__)["outer"]
        return outer(1), bool(outer.stats.cache_hits)

    assert [call(SOURCE), call(SOURCE)] == [(0x1234568, False), (0x1234568, True)]
    assert call(SOURCE.replace("0x1234567", "2")) == (3, False)
