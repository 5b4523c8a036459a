import runpy
import sys
from types import ModuleType
from unittest.mock import patch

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


CHANGES_IN_NUMBA = {
    "no module": lambda change: change.setitem(sys.modules, "numba.core.caching", None),
    "no class": lambda change: change.delattr("numba.core.caching.CompileResultCacheImpl"),
    "no subclassing": lambda change: change.setattr("numba.core.caching.FunctionCache", len),
    "another constructor": lambda change: change.setattr("numba.core.caching.Cache.__init__", lambda self: None),
    "no loader": lambda change: change.delattr("numba.core.caching.Cache._load_overload"),
    "another key": lambda change: change.setattr("numba.core.caching.Cache._index_key", lambda self: None),
    "another serialiser": lambda change: change.setattr("numba.core.serialize.dumps", lambda: None),
    "no runtime": lambda change: change.setattr("numba.core.runtime.rtsys", None),
    "no options": lambda change: change.setattr("numba.core.cpu.CPUTargetOptions", object),
}


@pytest.mark.parametrize("change", CHANGES_IN_NUMBA)
def test_a_kernel_gives_its_result_when_numbas_private_parts_have_changed(load, change):
    numba.njit(lambda: 0)()  # numba imports the rest of itself on its first call, which must not meet the change
    with patch.dict(sys.modules), pytest.MonkeyPatch.context() as changing:
        sys.modules.pop("trajframe.kernels.numba_internals", None)
        CHANGES_IN_NUMBA[change](changing)
        assert [load()[0], load()[0]] == [0x1234568] * 2


@pytest.mark.parametrize("called", ["add(x)", "adding.add(x)"])
def test_a_kernel_is_compiled_again_when_one_that_it_calls_has_changed(tmp_path, monkeypatch, called):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "calling.py").write_text(SOURCE.replace("def add", "def outer").replace("x + 0x1234567", called))

    def call(source):
        (tmp_path / "adding.py").write_text(source)
        callee = runpy.run_path(str(tmp_path / "adding.py"), run_name=__name__)
        adding = ModuleType("adding")
        adding.add = callee["add"]
        given = {"add": adding.add} if called == "add(x)" else {"adding": adding}
        outer = runpy.run_path(str(tmp_path / "calling.py"), given, run_name=__name__)["outer"]
        return outer(1), bool(outer.stats.cache_hits)

    assert [call(SOURCE), call(SOURCE)] == [(0x1234568, False), (0x1234568, True)]
    assert call(SOURCE.replace("0x1234567", "2")) == (3, False)
