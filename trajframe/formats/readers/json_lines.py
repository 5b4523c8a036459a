"""JSON Lines, or one JSON array: an object for each step, episode or batch of steps; or a table as pandas saves it."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Place, SourceError, shown
from trajframe.formats.names import SPACE_ROLES, ColumnNames, role_of, roles_of
from trajframe.formats.readers.raw import LINE, RawTable
from trajframe.formats.readers.text import find_encoding, open_text, read_block
from trajframe.table.flags import FLAGS

Record = dict[str, Any]

_BETWEEN = re.compile(r"(?:[\s,\[\]]|(?:#|//|```)[^\r\n]*)*")
_LINE_END = re.compile(r"\r\n?|\n")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def read_json_lines(path: Path, columns: ColumnNames) -> RawTable:
    encoding = find_encoding(path)

    def chunks() -> Iterator[pl.DataFrame]:
        with open_text(path, encoding) as file:
            blocks, numbers = filter(None, _blocks(file, path)), count()
            head = list(islice(blocks, 2))
            if sum(map(len, head)) == 1:
                line, whole = head[0][0]
                head = [[(line, record) for record in _pandas_rows(whole, columns) or [whole]]]
            for block in chain((head.pop(0) for _ in range(len(head))), blocks):
                rows = [
                    step | {LINE: line}
                    for line, record in block
                    for step in _steps(record, columns, Place(path, "line", line), next(numbers))
                ]
                if rows:
                    yield _frame(rows, path)

    return RawTable(path, chunks, unit="line")


def _blocks(file: TextIO, path: Path) -> Iterator[list[tuple[int, Record]]]:
    """Each object with its line. They may be spread over lines, and stand in an array."""
    decode = json.JSONDecoder().raw_decode
    text, line = read_block(file, path), 1
    while text:
        more, records, at = read_block(file, path), [], 0
        while True:
            start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + len(_LINE_END.findall(text, at, start)), start
            if at == len(text):
                break
            try:
                record, end = decode(text, at)
            except RecursionError:
                limits.check_nesting(limits.MAX_NESTING + 1, f"{path}, line {line}")
            except ValueError as error:
                fault = getattr(error, "pos", at)
                if more and fault >= len(text.rstrip()):
                    limits.check_row(len(text) - at, f"the object on line {line} of {path}")
                    break
                kind = SourceError if text[at] == "{" or line > 1 else NotSteps
                cause = f"{getattr(error, 'msg', error)}, at {shown(text[fault : fault + 20])}"
                raise kind(f"not valid JSON ({cause})", "Mend or delete the line.", Place(path, "line", line)) from None
            if not isinstance(record, dict):
                raise NotSteps(f'{path}, line {line}: {shown(record)} is not an object such as {{"reward": 1.0, …}}')
            records.append((line, record))
            line, at = line + len(_LINE_END.findall(text, at, end)), end
        yield records
        text = text[at:] + more


def _pandas_rows(whole: Record, columns: ColumnNames) -> list[Record] | None:
    """The rows, if a file's only object is a table in one of the orients of pandas' to_json. The index is dropped."""
    match whole:
        case {"schema": {"fields": _}, "data": list(rows)} if all(isinstance(row, dict) for row in rows):
            return rows
        case {"columns": list(names), "data": list(rows)}:
            fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
            return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else None
    parts = list(whole.values())
    if not parts or not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return None
    is_by_row = any(roles_of(parts[0], columns).values()) and not any(roles_of(whole, columns).values())
    if is_by_row:
        # Under other keys these may be agents or runs, whose names must not be lost.
        return parts if all(key.isdecimal() for key in whole) else None
    return [{name: column[key] for name, column in whole.items()} for key in parts[0]]


def _steps(record: Record, columns: ColumnNames, place: Place, number: int) -> list[Record]:
    if isinstance(batches := record.get("policy_batches"), dict):
        return [
            step | ({"lane": policy} if len(batches) > 1 and "agent_index" not in step else {})
            for policy, batch in batches.items()
            for step in _steps(batch if isinstance(batch, dict) else {}, columns, place, number)
        ]
    rewards = record.get(str(columns.get("reward")))
    rewards = rewards or next((value for name, value in record.items() if role_of(name) == "reward"), None)
    if not isinstance(rewards, list) or (len(rewards) == 1 and not _is_batch_of_one(record)):
        return [_flat(record, place)]
    return _unbatched(_flat(record, place, as_text=False), len(rewards), place, number)


def _is_batch_of_one(record: Record) -> bool:
    """Not one step whose reward has the shape (1,)."""
    marks = [value for name, value in record.items() if role_of(name) in (*SPACE_ROLES, "done", "terminated")]
    return all(isinstance(value, dict | str) or (isinstance(value, list) and len(value) in (1, 2)) for value in marks)


def _unbatched(batch: Record, length: int, place: Place, number: int) -> list[Record]:
    """A row for each step. A state beyond the last makes a row of its own, and what is no list is on every row."""
    steps: list[Record] = [{} for _ in range(length)]
    closing: Record = {}
    roles = {name: role_of(name) for name in batch}
    for name, values in batch.items():
        role = roles[name]
        if not isinstance(values, list):
            on_last = role in FLAGS
            for step in steps[-1:] if on_last else () if (name, values) == ("type", "SampleBatch") else steps:
                step[name] = values
        elif len(values) == length or (len(values) == length + 1 and role in ("state", "value")):
            for step, value in zip(steps, values, strict=False):
                step[name] = value
            closing |= {name: values[-1]} if len(values) > length else {}
        elif role is not None:
            raise SourceError(f"{name} has {len(values):,} entries for {length:,} rewards", "Fix the line.", place)
    if closing and steps:
        steps.append(
            closing | {name: value for name, value in steps[-1].items() if roles[name] in ("run", "episode", "lane")}
        )
    is_episode = closing or not {*FLAGS, "step", "start"} & set(roles.values())
    own_id = {"episode": number} if is_episode and "episode" not in roles.values() else {}
    return [_flat(step | own_id, place) for step in steps]


def _flat(record: Record, place: Place, *, as_text: bool = True, depth: int = 0) -> Record:
    """Nested objects as names such as obs/position; values as the text that a CSV file would have."""
    limits.check_nesting(depth, place)
    flat = {}
    for name, value in record.items():
        kind = type(value)
        if kind is dict:
            inner = _flat(value, place, as_text=as_text, depth=depth + 1)
            flat.update({f"{name}/{key}": item for key, item in inner.items()})
        elif not as_text or value is None or kind is str:
            flat[name] = value
        else:
            flat[name] = _encode(value) if kind is list else str(value)
    return flat


def _frame(rows: list[Record], path: Path) -> pl.DataFrame:
    names = {name: None for row in rows for name in row}
    limits.check_columns(len(names), path)
    return pl.DataFrame(
        [pl.Series(name, [row.get(name) for row in rows], pl.Int64 if name == LINE else pl.String) for name in names]
    )
