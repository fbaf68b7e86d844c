"""Matches arguments to parameters, in both directions."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from tunefork._check.hierarchy import Hierarchy
from tunefork._check.lookup import Lookup
from tunefork._check.names import ANY, can_be
from tunefork._check.program import Program, source_of
from tunefork._check.shapes import Frame, Lazy, Table, Values, given, subscript, unknown
from tunefork._check.syntax import (
    Function,
    call_of,
    class_of,
    function_of,
    is_decorated,
    is_self,
    is_stored,
    last_name,
    method_of,
    parent,
    scope_of,
)


class Calls(Lookup):
    def __init__(self, program: Program, classes: Hierarchy, model: ast.ClassDef | None = None) -> None:
        super().__init__(program, classes, model)
        self._callers: dict[Function, list[ast.Call | None]] = {}

    def argument(
        self, call: ast.Call, name: str, position: int | None, frame: Frame, default: Lazy = list
    ) -> Values:
        for keyword in call.keywords:
            if keyword.arg == name:
                return self.value(keyword.value, frame)
        if position is not None:
            if any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1]):
                return [ANY]
            if position < len(call.args):
                return self.value(call.args[position], frame)
        spread = [value for k in call.keywords if k.arg is None for value in self.value(k.value, frame)]
        found = [subscript([value], [name]) or default() for value in spread]
        return [value for values in found for value in values] if spread else default()

    def passed(self, call: ast.Call, function: Function, parameter: ast.arg, frame: Frame) -> Values:
        signature = function.args
        if parameter is signature.vararg:
            return [ANY]
        if parameter is signature.kwarg:
            named = {each.arg for each in (*signature.args, *signature.kwonlyargs)}
            rest = [keyword for keyword in call.keywords if keyword.arg not in named]
            return [Table(tuple(self.merged(ast.Call(call.func, [], rest), frame)))]
        positional = [*signature.posonlyargs, *signature.args]
        position = positional.index(parameter) if parameter in positional else None
        if position is not None and self._fills_first(call, function):
            if position == 0:
                return [ANY]
            position -= 1
        return self.argument(call, parameter.arg, position, frame, self._default(function, parameter))

    def _fills_first(self, call: ast.Call, function: Function) -> bool:
        if not isinstance(scope_of(function), ast.ClassDef) or is_decorated(function, "staticmethod"):
            return False
        explicit = call.args and is_self(call.args[0]) and isinstance(call.func, ast.Attribute)
        return not (explicit and last_name(getattr(call.func, "value", None))[:1].isupper())

    def _default(self, function: Function, parameter: ast.arg) -> Lazy:
        signature = function.args
        positional = reversed([*signature.posonlyargs, *signature.args])
        defaults = dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
        defaults.update(zip(positional, reversed(signature.defaults), strict=False))
        default = defaults.get(parameter)
        return self.lazy(default, ()) if default else unknown

    def parameter(self, node: ast.arg, frame: Frame = ()) -> Values:
        function = scope_of(node)
        if not isinstance(function, Function):
            return [ANY]
        for depth, (entry, entered) in reversed(list(enumerate(frame))):
            if entered is function:
                return self.passed(entry, function, node, frame[:depth])
        callers = self.callers(function)
        if callers:
            return [v for call in callers for v in (self.passed(call, function, node, ()) if call else [ANY])]
        configured = self._configured(node.arg) if function.name == "__init__" else []
        # Lightning calls a hook with numbers of its own, such as the index of each loader.
        return [ANY if type(v) is int else v for v in self._default(function, node)()] + configured

    def _configured(self, name: str) -> Values:
        return [value for config in self.program.configs.values() for value in config.values(name)]

    def fields(self, cls: ast.ClassDef, name: str) -> Values:
        """What callers and configs give to a field of a dataclass or the like."""
        declared = [
            last_name(statement.target)
            for base in reversed(self.classes.ancestors(cls))
            for statement in base.body
            if isinstance(statement, ast.AnnAssign)
        ]
        if name not in declared or self.classes.member(cls, "__init__"):
            return []
        values = self._configured(name)
        for call in filter(None, map(call_of, self.program.mentions(cls.name))):
            values += self.argument(call, name, declared.index(name), (), given([]))
        return values

    def callers(self, function: Function) -> list[ast.Call | None]:
        """The calls that may run the function. `None` stands for handing it to other code."""
        if function not in self._callers:
            # The answer for a question that leads back here, and for a name too common to trace.
            self._callers[function] = [None]
            cls = scope_of(function)
            if function.name == "__init__" and isinstance(cls, ast.ClassDef):
                self._callers[function] = self._constructions(cls, function)
            elif not self.program.is_everywhere(function.name):
                references = [*self._references(function), *self._lookups(function)]
                self._callers[function] = list(map(call_of, references))
        return self._callers[function]

    def may_run(self, node: ast.AST) -> bool:
        """Whether the model may run this code: not if its method is overridden, and never called."""
        method = method_of(node)
        if method is None or self.model is None:
            return True
        return method in self.classes.member(self.model, method.name) or bool(self.callers(method))

    def _references(self, function: Function) -> list[ast.Name | ast.Attribute]:
        cls = scope_of(function)
        found: list[ast.Name | ast.Attribute] = []
        is_method = isinstance(cls, ast.ClassDef)
        for node in (self.program.attributes if is_method else self.program.mentions)(function.name):
            if is_stored(node):
                continue
            if isinstance(node, ast.Attribute) and is_self(node.value):
                related = isinstance(cls, ast.ClassDef) and any(
                    class_of(node) in self.classes.lineage(heir) for heir in self.selves(cls)
                )
                if not related:
                    continue
            values = self.value(node)
            if function in values or (ANY in values and isinstance(node, ast.Attribute)):
                found.append(node)
        return found

    def _lookups(self, function: Function) -> Iterator[ast.Call]:
        """Each `getattr(self, ...)` that may give the method."""
        cls = scope_of(function)
        heirs = self.selves(cls) if isinstance(cls, ast.ClassDef) else []
        family = dict.fromkeys(base for heir in heirs for base in self.classes.ancestors(heir))
        for source in dict.fromkeys(map(source_of, family)):
            for call in filter(None, map(call_of, source.index.mentions.get("getattr", []))):
                if len(call.args) > 1 and is_self(call.args[0]) and class_of(call) in family:
                    name = _outline(call.args[1])
                    # With no part of the name known, only a call shows that a method is meant.
                    if can_be(name, function.name) and (name != ANY or call_of(call)):
                        yield call

    def _constructions(self, cls: ast.ClassDef, initialiser: Function) -> list[ast.Call | None]:
        found: list[ast.Call | None] = []
        for heir in self.selves(cls):
            if initialiser in self.classes.member(heir, "__init__"):
                for node in self.program.mentions(heir.name):
                    if call_of(node) and heir in self.value(node):
                        found.append(call_of(node))
            for base in self.classes.ancestors(heir):
                for node in source_of(base).index.mentions.get("__init__", []):
                    method = function_of(node)
                    if method and parent(method) is base and initialiser in self.value(node):
                        found.append(call_of(node))
        return list(dict.fromkeys(found))


def _outline(node: ast.AST) -> str:
    """The literal parts of a string. To resolve the rest, the callers being sought might be needed."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_outline, node.values))
    return str(node.value) if isinstance(node, ast.Constant) else ANY
