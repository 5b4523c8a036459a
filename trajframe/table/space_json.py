"""Gymnasium spaces as strict JSON, for footers and checkpoints."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.table.strict_json import jsonable


def space_to_json(space: spaces.Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": "".join(sorted(space.character_set)), **lengths}
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[jsonable(key), space_to_json(part)] for key, part in space.items()]}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"type": kind, "spaces": [space_to_json(part) for part in space.spaces]}
        case spaces.Sequence():
            return {"type": "Sequence", "space": space_to_json(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else space_to_json(space.edge_space)
            return {"type": "Graph", "nodes": space_to_json(space.node_space), "edges": edges}
    raise TrajframeError(f"cannot describe the space {space}. Wrap the environment to use Gymnasium's spaces.")


def _bound(bound: NDArray[Any]) -> Any:
    flat = bound.reshape(-1)
    return jsonable(flat[0] if flat.size and (flat == flat[0]).all() else flat)


def space_from_json(description: dict[str, Any]) -> spaces.Space[Any]:
    try:
        space: spaces.Space[Any] = _parse(description)
    except (LookupError, TypeError, ValueError, AssertionError, OverflowError, MemoryError, RecursionError) as error:
        raise TrajframeError(f"a stored space is damaged: {error}") from error
    return space


def _parse(space: dict[str, Any]) -> Any:
    match space["type"]:
        case "Box":
            shape, dtype = tuple(space["shape"]), np.dtype(space["dtype"])
            low, high = (np.array(space[side], dtype) for side in ("low", "high"))
            low, high = (bound.reshape(shape) if bound.ndim else np.full(shape, bound) for bound in (low, high))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(space["n"], start=space["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space["nvec"], np.dtype(space["dtype"]).type, start=space["start"])
        case "MultiBinary":
            return spaces.MultiBinary(space["shape"][0] if len(space["shape"]) == 1 else space["shape"])
        case "Text":
            return spaces.Text(space["max_length"], min_length=space["min_length"], charset=space["charset"])
        case "Dict":
            return spaces.Dict([(key, _parse(part)) for key, part in space["spaces"]])
        case "Tuple":
            return spaces.Tuple([_parse(part) for part in space["spaces"]])
        case "OneOf":
            return spaces.OneOf([_parse(part) for part in space["spaces"]])
        case "Sequence":
            return spaces.Sequence(_parse(space["space"]), stack=space["stack"])
        case "Graph":
            return spaces.Graph(_parse(space["nodes"]), space["edges"] and _parse(space["edges"]))
    raise ValueError(f"no space is called {space['type']!r}")
