"""Which format a file is in."""

from pathlib import Path

from trajframe.errors import TrajframeError
from trajframe.formats.raw import NotSteps, reading

# Each kind is read by read_<kind> in the module of that name.
_SUFFIXES = {
    "delimited": (".csv", ".tsv", ".tab"),
    "json_lines": (".jsonl", ".ndjson", ".json"),
    "columnar": (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
    "npz": (".npz",),
    "hdf5": (".hdf5", ".h5", ".hdf"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_SIGNATURES = {b"PAR1": "columnar", b"ARROW1": "columnar", b"\x89HDF": "hdf5", b"{": "json_lines"}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix == ".gz" else suffix


def may_hold_steps(path: Path) -> bool:
    return _suffix(path) in _KINDS


def kind_of(path: Path) -> str:
    """By the suffix, else by the first bytes."""
    if may_hold_steps(path):
        return _KINDS[_suffix(path)]
    with reading(path, "a file"), path.open("rb") as file:
        head = file.read(8)
    if _suffix(path) in _PICKLES or head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise TrajframeError(
            f"{path} is pickled, and pickles are never loaded. "
            "If you trust the file, load it yourself and give its arrays or episodes to tj.as_steps."
        )
    if _suffix(path) in (".xlsx", ".xls", ".ods"):
        raise NotSteps(f"{path} is a spreadsheet. Save it as CSV.")
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), "delimited")


def minari_folder(path: Path) -> Path | None:
    """The `data` folder of the Minari dataset that this file belongs to, if any."""
    folder = path.parent.parent if path.parent.name.isdecimal() else path.parent
    is_minaris = path.name in ("metadata.json", "main_data.hdf5") or (
        folder != path.parent and path.stem.startswith("part-")
    )
    if is_minaris and (folder / "metadata.json").is_file():
        return folder if (folder / "main_data.hdf5").is_file() or (folder / "0" / "metadata.json").is_file() else None
    return None
