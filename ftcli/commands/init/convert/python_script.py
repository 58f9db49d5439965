"""Reads what a Python script or a notebook passes to its calls, without running any of it.

A call is only recorded, with its arguments. The values that are worked out are literals, variables that have one
value, and text that is joined or formatted from those. Anything else is Unresolved. A function that formats a row can
be followed in the same way, on a row of placeholders, which gives the template that it fills in.
"""

import ast
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert.ledger import Unresolved
from ftcli.commands.init.convert.notebooks import cells, parse_cell
from ftcli.commands.init.convert.python_values import (
    END_OF_TEXT,
    START_OF_TEXT,
    Call,
    Function,
    Imported,
    Row,
    Scope,
    calculated,
    formatted,
    is_literal,
    item_of,
    joined,
    spoil,
)
from ftcli.errors import InputError, first_line

_MAX_SIZE = 100_000  # of a value's text, since a few lines can double it again and again
_MAX_CALLS = 2000  # of the script's own functions


class _ReturnError(Exception):
    """This ends the reading of a function, with its value."""


class Script:
    """This follows a script's statements in order, and lists its calls and the packages that it imports."""

    def __init__(self, path: Path) -> None:
        self.calls: list[Call] = []
        self.packages: set[str] = set()
        self._place = ""
        self._is_certain = True  # that the statement is reached, and only once
        self._open_functions: list[str] = []
        self._may_have_left = False  # the function that is being read, or a round of a loop in it
        self._calls_followed = count()
        scope: Scope = {"__name__": "__main__"}
        for self._place, code in cells(path):
            try:
                self._block(parse_cell(code), scope)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                if any(call.name == "train" for call in self.calls):
                    continue
                cause = f"{path}, {self._place} {getattr(error, 'lineno', None) or 1}: this cannot be read as Python"
                reason = getattr(error, "msg", first_line(error))
                raise InputError(f"{cause} ({reason}).\n  Correct it, or remove it.") from None

    def apply(self, function: Function, arguments: list[Any], keywords: Scope) -> Any:
        """Returns what a function of the script's gives for these arguments, or Unresolved."""
        unresolved = Unresolved(f"{function.place} {function.body[0].lineno}")
        if function.name in self._open_functions or next(self._calls_followed) > _MAX_CALLS:
            return unresolved
        names = [parameter.arg for parameter in function.parameters.args]
        defaults = [self._value(node, function.scope) for node in function.parameters.defaults]
        scope = function.scope | dict.fromkeys(_stored_names(function.parameters), unresolved)
        for name in _stored_names(*function.body):  # those are the function's own, whatever the script has
            if name not in names:
                scope.pop(name, None)
        scope |= dict(zip(reversed(names), reversed(defaults), strict=False))
        scope |= dict(zip(names, arguments, strict=False)) | keywords
        self._open_functions.append(function.name)
        outer = self._place, self._may_have_left
        self._place, self._may_have_left = function.place, False
        try:
            self._block(function.body, scope)
        except _ReturnError as returned:
            return unresolved if self._may_have_left else returned.args[0]
        finally:
            self._open_functions.pop()
            self._place, self._may_have_left = outer
        return unresolved

    def _unresolved(self, node: ast.stmt | ast.expr) -> Unresolved:
        return Unresolved(f"{self._place} {node.lineno}")

    def _block(self, statements: list[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Import(names):
                tops = {alias: alias.name if alias.asname else alias.name.partition(".")[0] for alias in names}
                self.packages |= {alias.name.partition(".")[0] for alias in names}
                scope |= {alias.asname or top: Imported(top) for alias, top in tops.items()}
            case ast.ImportFrom(module, names):
                self.packages.add(str(module).partition(".")[0])
                scope |= {alias.asname or alias.name: Imported(f"{module}.{alias.name}") for alias in names}
            case ast.FunctionDef(name, parameters, body, decorators) if self._is_certain and not decorators:
                scope[name] = Function(name, parameters, body, {}, self._place)
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AsyncFunctionDef(name):
                scope[name] = self._unresolved(node)
            case ast.Assign(targets, value):
                result = self._value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target):
                self._assign(target, self._unresolved(node), scope)
            case ast.Expr(ast.Call() as call):
                self._call_statement(call, scope)
            case ast.Return(value) if self._open_functions:
                result = value and self._value(value, scope)
                if self._is_certain:
                    raise _ReturnError(result)
                self._may_have_left = True
            case ast.Continue() | ast.Break():
                self._may_have_left = True
            case ast.If(test, body, otherwise) if is_literal(condition := self._value(test, scope)):
                self._block(body if condition else otherwise, scope)
            case ast.With(_, body):
                self._block(body, scope)
            case ast.For(target, items, body):
                values = self._value(items, scope)
                if isinstance(values, list) and len(values) == 1:
                    self._assign(target, values[0], scope)
                    self._block(body, scope)
                else:
                    self._uncertain(node, scope)
            case _:
                self._uncertain(node, scope)

    def _uncertain(self, node: ast.AST, scope: Scope) -> None:
        """Follows a block that may run any number of times. What it assigns is Unresolved."""
        was_certain, self._is_certain = self._is_certain, False
        try:
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.stmt):
                    self._statement(child, scope)
                elif isinstance(child, ast.expr):
                    scope |= dict.fromkeys(_stored_names(child), self._unresolved(child))
                else:
                    self._uncertain(child, scope)
        finally:
            self._is_certain = was_certain

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                before = scope.get(name, value)
                is_second_value = is_literal(before) and is_literal(value) and before != value
                scope[name] = self._unresolved(target) if is_second_value or not self._is_certain else value
            case ast.Tuple(names) | ast.List(names):
                if not (isinstance(value, list) and len(value) == len(names)):
                    value = [value if isinstance(value, Call) else self._unresolved(target)] * len(names)
                for inner, item in zip(names, value, strict=True):
                    self._assign(inner, item, scope)
            case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if isinstance(scope.get(name), Row):
                row = scope[name]
                if row.is_batch:
                    value = value[0] if isinstance(value, list) and value else self._unresolved(target)
                row.made[key] = value if self._is_certain else self._unresolved(target)
            case _:
                self._change(target, scope)

    def _change(self, node: ast.expr, scope: Scope) -> None:
        """Notes that an attribute, an item or a method changes the variable that it starts with."""
        path = []
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
            path.append(node.attr if isinstance(node, ast.Attribute) else "")
            node = node.func if isinstance(node, ast.Call) else node.value
        if not isinstance(node, ast.Name):
            return
        text = ".".join(filter(None, [node.id, *reversed(path)]))
        changed = scope.get(node.id)
        if text.endswith(("requires_grad", "requires_grad_")):  # of a parameter, in a loop over a model's
            changed = next((call for call in self.calls if call.name == "from_pretrained"), None)
        if isinstance(changed, Call):
            self.calls.append(Call(text, changed, [], {}, self._unresolved(node).place, is_change=True))
        elif isinstance(changed, list | dict | Row):
            spoil(changed, self._unresolved(node))

    def _call_statement(self, node: ast.Call, scope: Scope) -> None:
        """Follows a call whose result is not used, so that it is there for what it changes."""
        call = self._value(node, scope)
        if not isinstance(call, Call):
            return
        if call.name == "append" and call.receiver == [] and self._is_certain:  # a batch has one row
            call.receiver += call.arguments
            return
        self._change(node.func, scope)
        for argument in (*call.arguments, *call.keywords.values()):
            if isinstance(argument, Call):
                self.calls.append(Call(call.name, argument, [], {}, call.place, is_change=True))

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        """Returns what an expression stands for."""
        value = self._any_size(node, scope)
        if value is NotImplemented or len(repr(value)) > _MAX_SIZE:
            return self._unresolved(node)
        return value

    def _any_size(self, node: ast.expr, scope: Scope) -> Any:
        """Returns what an expression stands for, or NotImplemented."""
        match node:
            case ast.Constant(value) if value is not Ellipsis:
                return value
            case ast.Name(name):
                value = scope.get(name, Imported(name))  # or built in
                if isinstance(value, Function):
                    return replace(value, scope=dict(scope))
                return value
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item, scope) for item in items]
            case ast.Dict(keys, values):
                names = [key and self._value(key, scope) for key in keys]
                if all(isinstance(name, str) and is_literal(name) for name in names):
                    return {name: self._value(value, scope) for name, value in zip(names, values, strict=True)}
            case ast.Lambda(parameters, body):
                return self._lambda(parameters, body, scope)
            case ast.Attribute(_, "eos_token"):
                return END_OF_TEXT
            case ast.Attribute(_, "bos_token"):
                return START_OF_TEXT
            case ast.Attribute(owner, name) if isinstance(module := self._value(owner, scope), Imported):
                return Imported(f"{module.name}.{name}")
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return -number
            case ast.Compare(left, [ast.Eq()], [right]):
                sides = [self._value(left, scope), self._value(right, scope)]
                return sides[0] == sides[1] if is_literal(sides) else NotImplemented
            case ast.BinOp(left, operation, right):
                return calculated(self._value(left, scope), operation, self._value(right, scope))
            case ast.IfExp(test, chosen, other):  # so that the calls in it are listed
                self._statement(ast.If(test, [ast.Expr(chosen)], [ast.Expr(other)]), scope)
            case ast.JoinedStr(parts):
                return joined([self._value(part, scope) for part in parts])
            case ast.FormattedValue(value, -1, None):
                return self._value(value, scope)
            case ast.Subscript(owner, key):
                return item_of(self._value(owner, scope), self._value(key, scope), self._unresolved(node).place)
            case ast.ListComp(item, [ast.comprehension(ast.Name() | ast.Tuple() as target, items, [])]):
                return self._comprehension(item, target, self._value(items, scope), scope)
            case ast.Call():
                return self._call(node, scope)
        return NotImplemented

    def _lambda(self, parameters: ast.arguments, body: ast.expr, scope: Scope) -> Function:
        return Function("lambda", parameters, [ast.Return(body, lineno=body.lineno)], dict(scope), self._place)

    def _comprehension(self, item: ast.expr, target: ast.expr, items: Any, scope: Scope) -> Any:
        """Returns a batch's list of one. Over the result of a call, such as a data set, it stands for a map."""
        if isinstance(items, Call) and isinstance(target, ast.Name):
            parameters = ast.arguments([], [ast.arg(target.id)], None, [], [], None, [])
            return Call("map", items, [self._lambda(parameters, item, scope)], {}, self._unresolved(item).place)
        if not (isinstance(items, list) and len(items) == 1):
            return NotImplemented
        inner = {name: value for name, value in scope.items() if name not in _stored_names(target)}
        self._assign(target, items[0], inner)
        return [self._value(item, inner)]

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        """Returns a Call, or the result of str.format, zip, dict or a function of the script's."""
        arguments = [self._value(argument, scope) for argument in node.args]
        keywords: Scope = {}
        for keyword in node.keywords:
            value = self._value(keyword.value, scope)
            keywords |= value if keyword.arg is None and isinstance(value, dict) else {keyword.arg or "**": value}
        receiver = None
        if isinstance(node.func, ast.Attribute):
            receiver, name = self._value(node.func.value, scope), node.func.attr
        else:
            called = self._value(node.func, scope)
            if isinstance(called, Function):
                return self.apply(called, arguments, keywords)
            name = called.name.rpartition(".")[2] if isinstance(called, Imported) else getattr(node.func, "id", "")
        if name == "format" and isinstance(receiver, str):
            return formatted(receiver, arguments, keywords)
        if name == "zip" and all(isinstance(items, list) and len(items) == 1 for items in arguments):
            return [[items[0] for items in arguments]]
        if name == "dict" and not arguments:
            return keywords
        call = Call(name, receiver, arguments, keywords, self._unresolved(node).place, self._is_certain)
        if name == "apply_chat_template" and arguments and _is_batch_of_conversations(arguments[0]):
            call.arguments = arguments[0]
            return [call]
        self.calls.append(call)
        return call


def _stored_names(*nodes: ast.AST) -> set[str]:
    """Returns the names that the nodes assign, or have as parameters."""
    inner = [child for node in nodes for child in ast.walk(node)]
    stored = {child.id for child in inner if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)}
    return stored | {child.arg for child in inner if isinstance(child, ast.arg)}


def _is_batch_of_conversations(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list)
