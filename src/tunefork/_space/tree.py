"""A search space as a tree of dicts, lists and tuples, with domains, grids and constants for leaves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tunefork._space.domains import Categorical, Domain, listed_values
from tunefork._values import Config, is_plain, to_plain

Path: TypeAlias = tuple[Any, ...]

GRID = "grid_search"


def is_grid(node: object) -> bool:
    """A grid is written as in Ray Tune, `{"grid_search": [...]}`, so that it can come from YAML."""
    return isinstance(node, dict) and len(node) == 1 and GRID in node


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every domain, grid and constant. A list or tuple with nothing to search in it is one constant."""
    if isinstance(node, dict) and not is_grid(node) and (node or not path):
        for key, child in node.items():
            yield from leaves(child, (*path, key))
    elif isinstance(node, (list, tuple)) and varies(node):
        for index, child in enumerate(node):
            yield from leaves(child, (*path, index))
    else:
        yield path, node


def varies(node: Any) -> bool:
    """Whether there is a domain or a grid anywhere in `node`."""
    if isinstance(node, dict):
        return is_grid(node) or any(map(varies, node.values()))
    if isinstance(node, (list, tuple)):
        return any(map(varies, node))
    return isinstance(node, Domain)


def variables(space: Any) -> list[tuple[Path, Any]]:
    """The domains and grids, in the order written."""
    return [(path, leaf) for path, leaf in leaves(space) if isinstance(leaf, Domain) or is_grid(leaf)]


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def value_at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key]
    return node


def has_path(node: Any, path: Path) -> bool:
    try:
        value_at(node, path)
    except (KeyError, IndexError, TypeError):
        return False
    return True


def assigned(node: Any, values: Mapping[Path, Any]) -> Any:
    """A copy of `node` with these values put in. Only the containers on the way to them are copied."""
    for path, value in values.items():
        node = _replaced(node, path, value)
    return node


def _replaced(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(node, (list, tuple)):
        items = list(node)
        items[key] = _replaced(items[key], rest, value)
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    copy = node.copy() if isinstance(node, dict) else {}
    copy[key] = _replaced(copy.get(key), rest, value)
    return copy


def overlaid(space: Config, given: Mapping[Any, Any]) -> Config:
    """The space with part of a config put in, which may be nested or have flat keys such as "a/b"."""
    by_name = {name_of(path): path for path, _ in leaves(space)}
    merged = dict(space)
    for key, value in given.items():
        below = merged.get(key)
        if isinstance(value, dict) and isinstance(below, dict) and not is_grid(below):
            merged[key] = overlaid(below, value)
        else:
            merged = _replaced(merged, (key,) if key in merged else by_name.get(key, (key,)), value)
    return merged


def grid_size(node: Any) -> int:
    return math.prod(sum(map(grid_size, values)) for _, values in _grids(node))


def grid_point(node: Any, index: int) -> Any:
    """`node` with its grids at combination `index`. The first key in sorted order changes fastest."""
    chosen = {}
    for path, values in _grids(node):
        sizes = [grid_size(value) for value in values]
        index, place = divmod(index, sum(sizes))
        for value, size in zip(values, sizes, strict=True):
            if place < size:
                chosen[path] = grid_point(value, place)
                break
            place -= size
    return assigned(node, chosen)


def _grids(node: Any) -> list[tuple[Path, list[Any]]]:
    if not isinstance(node, (dict, list, tuple)):
        return []
    grids = [(path, listed_values(GRID, leaf[GRID])) for path, leaf in leaves(node) if is_grid(leaf)]
    return sorted(grids, key=lambda grid: [(isinstance(key, str), key) for key in grid[0]])


def describe(space: Config) -> dict[str, dict[str, Any]]:
    """The space as JSON, by flat key. It is the same in every process for the same script."""
    described = {}
    for path, leaf in leaves(space):
        if isinstance(leaf, Domain):
            described[name_of(path)] = leaf.describe()
        elif is_grid(leaf):
            described[name_of(path)] = {"kind": "grid", "values": to_plain(list(leaf[GRID]), stable=True)}
        else:
            described[name_of(path)] = {"kind": "constant", "value": to_plain(leaf, stable=True)}
    return described


def objects_in(node: Any) -> list[Any]:
    """The values in a space that JSON can't hold, in a fixed order, so that a number can stand for each."""
    if isinstance(node, Categorical):
        return objects_in(node.categories)
    if type(node) is dict:
        return [found for key in sorted(node, key=str) for found in objects_in(node[key])]
    if type(node) in (list, tuple):
        return [found for child in node for found in objects_in(child)]
    return [] if isinstance(node, Domain) or is_plain(node) else [node]
