"""JSON Lines, or one JSON array: an object for each step, episode or batch of steps; or a table as pandas saves it."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Place, SourceError, shown
from trajframe.formats.names import MARKER_ROLES, SPACE_ROLES, ColumnNames, Options, role_of, roles_of
from trajframe.formats.readers.raw import LINE, Raw
from trajframe.formats.readers.records import Arrays, are_episodes, episode_frames
from trajframe.formats.readers.text import Text, open_text
from trajframe.formats.spool import Spool
from trajframe.table.flags import FLAGS
from trajframe.table.named_arrays import named_arrays
from trajframe.table.schema import FINAL_COLUMNS

Record = dict[str, Any]

_BETWEEN = re.compile(r"(?:[\s,\[\]]|(?:#|//|```)[^\r\n]*)*")
_LINE_END = re.compile(r"\r\n?|\n")
_STEP_LISTS = ("steps", "transitions", "trajectory", "timesteps")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def read_json_lines(path: Path, options: Options, spool: Spool) -> Raw:
    def chunks() -> Iterator[pl.DataFrame]:
        with open_text(path) as file:
            blocks, numbers = filter(None, _blocks(file)), count()
            head = list(islice(blocks, 2))
            if sum(map(len, head)) == 1:
                line, whole = head[0][0]
                head = [[(line, record) for record in _pandas_rows(whole, options.columns) or [whole]]]
            otherwise = bool(head) and _are_bare_episodes([record for _, record in head[0]], options, path)
            for block in chain((head.pop(0) for _ in range(len(head))), blocks):
                records = (
                    (Place(path, "line", line), one)
                    for line, record in block
                    for one in _nested_steps(record, numbers, options) or _by_policy(record)
                )
                for is_batch, alike in groupby(records, lambda pair: _is_batch(pair[1], options, otherwise)):
                    if is_batch:
                        yield from episode_frames((_batch(*pair, next(numbers), options) for pair in alike), options)
                    else:
                        yield _frame([_flat(record, place) | {LINE: place.line} for place, record in alike], path)

    return Raw(path, options, chunks=spool.keep(chunks()), unit="line", is_unrolled=True)


def _blocks(file: Text) -> Iterator[list[tuple[int, Record]]]:
    """Each object with its line. They may be spread over lines, and stand in an array."""
    decode, blocks, path = json.JSONDecoder().raw_decode, map(bytes.decode, file.blocks(limits.CHUNK_BYTES)), file.path
    text, line = next(blocks, ""), 1
    while text:
        more, records, at = next(blocks, ""), [], 0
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


def _nested_steps(record: Record, numbers: Iterator[int], options: Options) -> list[Record] | None:
    """The steps, if `record` is an episode that holds them as a list of objects. Each gains the episode's own values.

    The last step alone gains its flags and final values. A name that the steps' roles need becomes episode_<name>.
    """
    for key, steps in record.items():
        if type(steps) is not list or not steps or not all(type(step) is dict for step in steps):
            continue
        outer = roles_of((name for name in record if name != key), options.columns)
        inner = options.by_role(name for step in steps for name in step)
        is_step = "action" in outer.values() or ("reward" in outer.values() and key not in _STEP_LISTS)
        if is_step or not inner.keys() & {"reward", "action"} or _is_batch(steps[0], options, False):
            continue
        own = {
            f"episode_{name}" if role in (*inner, "step", "reward") else name: record[name]
            for name, role in outer.items()
        }
        last = {name: own.pop(name) for name in [*own] if outer.get(name) in (*FLAGS, *FINAL_COLUMNS)}
        own |= {} if "episode" in (*inner, *outer.values()) else {"episode": next(numbers)}
        return [own | step for step in (*steps[:-1], last | steps[-1])]
    return None


def _by_policy(record: Record) -> list[Record]:
    """RLlib keeps a batch for each policy on one line."""
    if not isinstance(batches := record.get("policy_batches"), dict):
        return [record]
    return [
        batch | ({"lane": policy} if len(batches) > 1 and "agent_index" not in batch else {})
        for policy, batch in batches.items()
        if isinstance(batch, dict)
    ]


def _are_bare_episodes(records: list[Record], options: Options, path: Path) -> bool:
    roles = roles_of(records[0], options.columns).values()
    return "action" in roles and "reward" not in roles and are_episodes(records, options, path)


def _is_batch(record: Record, options: Options, otherwise: bool) -> bool:
    """A list of one reward may also be a step's, of shape (1,)."""
    rewards = record.get(str(options.columns.get("reward")))
    rewards = rewards or next((value for name, value in record.items() if role_of(name) == "reward"), None)
    if not isinstance(rewards, list) or len(rewards) != 1:
        return isinstance(rewards, list) or otherwise
    marks = [value for name, value in record.items() if role_of(name) in (*SPACE_ROLES, "done", "terminated")]
    return all(isinstance(value, dict | str) or (isinstance(value, list) and len(value) in (1, 2)) for value in marks)


def _batch(place: Place, record: Record, number: int, options: Options) -> tuple[Place, Arrays]:
    """It is an episode, unless it has marks of its own on each step and no final state."""
    arrays = named_arrays({name: value for name, value in record.items() if (name, value) != ("type", "SampleBatch")})
    roles = roles_of(arrays, options.columns)
    sizes = {roles[name]: len(array) for name, array in arrays.items() if array.ndim}
    is_episode = sizes.get("state", 0) > sizes.get("reward", sizes.get("action", 0)) or not sizes.keys() & MARKER_ROLES
    own_id = {"episode": np.array(number)} if is_episode and "episode" not in roles.values() else {}
    return place, arrays | own_id | {LINE: np.array(place.line)}


def _flat(record: Record, place: Place, depth: int = 0) -> Record:
    """Nested objects as names such as obs/position; values as the text that a CSV file would have."""
    limits.check_nesting(depth, place)
    flat = {}
    for name, value in record.items():
        if (kind := type(value)) is dict:
            flat.update({f"{name}/{key}": item for key, item in _flat(value, place, depth + 1).items()})
        else:
            flat[name] = value if value is None or kind is str else _encode(value) if kind is list else str(value)
    return flat


def _frame(rows: list[Record], path: Path) -> pl.DataFrame:
    names = {name: None for row in rows for name in row}
    limits.check_columns(len(names), path)
    return pl.DataFrame(
        [pl.Series(name, [row.get(name) for row in rows], pl.Int64 if name == LINE else pl.String) for name in names]
    )
