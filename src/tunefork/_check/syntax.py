"""Parses Python, and answers questions about where a node stands in its tree."""

from __future__ import annotations

import ast
import sys
import warnings
from collections.abc import Iterator

from tunefork._check.files import Unreadable

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
# The parser makes one node of each of these kinds, and uses it everywhere.
_SHARED = (ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            # Such as an invalid escape in a string, which is not this command's business.
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError as error:
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        raise Unreadable(f"does not parse as {python} ({error.msg})", error.lineno or 1) from error
    except ValueError as error:
        raise Unreadable(f"does not parse ({error})") from error
    except (RecursionError, MemoryError) as error:
        raise Unreadable("nested too deeply") from error


def link(tree: ast.Module) -> list[ast.AST]:
    """Let every node know its parent, and return them all."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, _SHARED):
                child._above = node  # type: ignore[attr-defined]
                nodes.append(child)
    return nodes


def parent(node: ast.AST | None) -> ast.AST | None:
    return getattr(node, "_above", None)


def outwards(node: ast.AST | None) -> Iterator[ast.AST]:
    """The node, and then each node that holds it."""
    while node is not None:
        yield node
        node = parent(node)


def scope_of(node: ast.AST) -> ast.AST:
    """The function, class, comprehension or module whose names `node` sees first."""
    if isinstance(node, ast.arg):
        return parent(parent(node)) or node
    child = node
    for above in outwards(parent(node)):
        if isinstance(above, Function | ast.ClassDef) and isinstance(child, ast.stmt):
            return above
        if isinstance(above, Comprehension) or (isinstance(above, ast.Lambda) and child is above.body):
            return above
        child = above
    return child


def class_of(node: ast.AST) -> ast.ClassDef | None:
    return next((above for above in outwards(parent(node)) if isinstance(above, ast.ClassDef)), None)


def function_of(node: ast.AST) -> Function | None:
    return next((above for above in outwards(parent(node)) if isinstance(above, Function)), None)


def method_of(node: ast.AST) -> Function | None:
    for above in outwards(node):
        if isinstance(above, Function) and isinstance(scope_of(above), ast.ClassDef):
            return above
    return None


def call_of(node: ast.AST | None) -> ast.Call | None:
    """The call in which `node` is the thing called."""
    above = parent(node)
    return above if isinstance(above, ast.Call) and above.func is node else None


def last_name(node: ast.AST | None) -> str:
    """`c` for `a.b.c` and for `c(x)`."""
    while isinstance(node, ast.Call):
        node = node.func
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def is_self(node: ast.AST) -> bool:
    """Whether this is `self`, `cls` or `super()` in a class."""
    if isinstance(node, ast.Call):
        return last_name(node) == "super"
    return isinstance(node, ast.Name) and node.id in ("self", "cls") and class_of(node) is not None


def is_stored(node: ast.AST | None) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def is_decorated(function: Function, *names: str) -> bool:
    return any(last_name(decorator) in names for decorator in function.decorator_list)


def is_unconditional(node: ast.AST) -> bool:
    """Whether this stands in a function that has no branches, so that every call reaches it."""
    function = function_of(node)
    branches = ast.If | ast.IfExp | ast.Match | ast.Try | ast.For | ast.While
    return function is not None and not any(isinstance(each, branches) for each in ast.walk(function))


def reaching(bindings: list[ast.AST], use: ast.AST) -> list[ast.AST]:
    """Those bindings of a name that can be in force at `use`, which is in the same scope."""
    around = set(outwards(use))
    reach: list[ast.AST] = []
    again: list[ast.AST] = []
    for binding in sorted(bindings, key=_start):
        statement = next(node for node in outwards(binding) if isinstance(node, ast.stmt))
        assigns = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        inside = assigns and statement in around and not isinstance(parent(binding), ast.NamedExpr)
        if _start(binding) > _start(use) or inside:
            if any(isinstance(node, ast.For | ast.While) and node in around for node in outwards(binding)):
                again.append(binding)
        elif statement in around or (not isinstance(statement, ast.For) and _share_block(statement, around)):
            reach = [binding]
        else:
            reach.append(binding)
    return reach + again or bindings


def _share_block(statement: ast.stmt, around: set[ast.AST]) -> bool:
    """Whether one of the nodes is in the same `body` or `else` as the statement."""
    above = parent(statement)
    sibling = next((node for node in around if parent(node) is above), None)
    if sibling is None:
        return False
    others = [getattr(above, field, []) for field in ("handlers", "orelse", "finalbody")]
    return isinstance(sibling, ast.stmt) and all((statement in each) == (sibling in each) for each in others)


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
